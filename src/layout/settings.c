#include "layout/settings.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"
#include "os/cgroup.h"

#define DEFAULT_KEEP 600
#define MAX_THREADS 256
/* About thirty years, which is "for ever" and still fits a timespec. */
#define MAX_SECONDS 1e9

const char *wfs_option_value(const char *option, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(option, name, length) != 0 || (option[length] && option[length] != '='))
        return NULL;
    return option + length + (option[length] == '=');
}

/* Digits with an optional fraction, whatever the locale; returns what follows, or NULL. */
static const char *parse_decimal(const char *text, long double *number)
{
    long double scale = 1;
    const char *point = NULL;
    *number = 0;
    if (!isdigit((unsigned char)*text))
        return NULL;
    for (; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
        if (*text == '.') {
            point = text;
            continue;
        }
        *number = *number * 10 + (*text - '0');
        scale *= point ? 10 : 1;
    }
    *number /= scale;
    return text;
}

int wfs_option_seconds(const char *option, const char *value, double *seconds, wfs_error *error)
{
    long double number;
    const char *rest = parse_decimal(value, &number);
    if (!rest || *rest || !(number <= MAX_SECONDS))
        return wfs_fail(error, EINVAL, "%s: give a number of seconds, such as 600 or 0.5", option);
    *seconds = (double)number;
    return 0;
}

int wfs_option_flag(const char *option, const char *value, bool *flag, wfs_error *error)
{
    *flag = true;
    return *value ? wfs_fail(error, EINVAL, "%s: this option takes no value", option) : 0;
}

int wfs_option_size(const char *option, const char *value, uint64_t *size, wfs_error *error)
{
    static const char units[] = "KMGT";
    long double number;
    const char *rest = parse_decimal(value, &number);
    const char *unit = rest && *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    if (unit) {
        number *= (long double)(WFS_KIB << 10 * (unit - units));
        rest += strcasecmp(rest + 1, "iB") == 0 ? 3 : 1;
    }
    if (!rest || *rest || !(number <= (long double)INT64_MAX))
        return wfs_fail(error, EINVAL, "%s: give a size, such as 64M or 60G", option);
    *size = (uint64_t)number;
    return 0;
}

static int parse_count(const char *option, const char *value, uint64_t *count, wfs_error *error)
{
    long double number;
    const char *rest = parse_decimal(value, &number);
    if (!rest || *rest || strchr(value, '.') || number < 1 || number > MAX_THREADS)
        return wfs_fail(error, EINVAL, "%s: give a number from 1 to %d", option, MAX_THREADS);
    *count = (uint64_t)number;
    return 0;
}

/* CHOICES lists the names of an enum's values in order, as "a|b|c". */
static int parse_choice(const char *option, const char *value, const char *choices,
                        unsigned *choice, wfs_error *error)
{
    const char *name = choices;
    for (unsigned index = 0; *name; index++) {
        size_t length = strcspn(name, "|");
        if (strlen(value) == length && strncmp(name, value, length) == 0) {
            *choice = index;
            return 0;
        }
        name += length + (name[length] == '|');
    }
    return wfs_fail(error, EINVAL, "%s: choose one of %s", option, choices);
}

int wfs_settings_apply(wfs_settings *settings, const char *option, wfs_error *error)
{
    const char *value;
    if ((value = wfs_option_value(option, "gpu_limit")))
        return wfs_option_size(option, value, &settings->gpu_limit, error);
    if ((value = wfs_option_value(option, "host_limit")))
        return wfs_option_size(option, value, &settings->host_limit, error);
    if ((value = wfs_option_value(option, "keep")))
        return wfs_option_seconds(option, value, &settings->keep, error);
    if ((value = wfs_option_value(option, "pin")))
        return wfs_option_flag(option, value, &settings->pin, error);
    if ((value = wfs_option_value(option, "verbose")))
        return wfs_option_flag(option, value, &settings->verbose, error);
    if ((value = wfs_option_value(option, "copy")))
        return parse_choice(option, value, "auto|staged|mapped", &settings->copy, error);
    if ((value = wfs_option_value(option, "io")))
        return parse_choice(option, value, "auto|buffered|direct", &settings->io, error);
    if ((value = wfs_option_value(option, "threads")))
        return parse_count(option, value, &settings->threads, error);
    if ((value = wfs_option_value(option, "numa")))
        return parse_choice(option, value, "disabled|distribute|isolate|numactl|mirror",
                            &settings->numa.strategy, error);
    return 1;
}

static int parse_chunk(const char *option, const char *value, uint64_t *size, wfs_error *error)
{
    WFS_TRY(wfs_option_size(option, value, size, error));
    if (*size % (64 * WFS_KIB) || *size > WFS_GIB)
        return wfs_fail(error, EINVAL, "%s: give a multiple of 64K, up to 1G", option);
    return 0;
}

static int apply_tuning(void *context, const char *option, wfs_error *error)
{
    wfs_tuning *tuning = context;
    const char *value;
    if ((value = wfs_option_value(option, "staged_chunk")))
        return parse_chunk(option, value, &tuning->staged_chunk, error);
    if ((value = wfs_option_value(option, "staged_ring")))
        return parse_chunk(option, value, &tuning->staged_ring, error);
    if ((value = wfs_option_value(option, "mapped_chunk")))
        return parse_chunk(option, value, &tuning->mapped_chunk, error);
    if ((value = wfs_option_value(option, "streams")))
        return parse_count(option, value, &tuning->streams, error);
    if ((value = wfs_option_value(option, "fetchers")))
        return parse_count(option, value, &tuning->fetchers, error);
    if ((value = wfs_option_value(option, "linger")))
        return wfs_option_seconds(option, value, &tuning->linger, error);
    if ((value = wfs_option_value(option, "side")))
        return wfs_option_flag(option, value, &tuning->side, error);
    if ((value = wfs_option_value(option, "kernel")))
        return wfs_option_flag(option, value, &tuning->kernel, error);
    return 1;
}

int wfs_option_each(const char *list, wfs_option_taker take, void *context, wfs_error *error)
{
    WFS_AUTOFREE char *copy = strdup(list ? list : "");
    if (!copy)
        return wfs_fail_memory(error);
    char *rest = NULL;
    for (char *option = strtok_r(copy, ",", &rest); option; option = strtok_r(NULL, ",", &rest)) {
        int result = take(context, option, error);
        if (result)
            return result < 0 ? result : wfs_fail(error, EINVAL, "%s: no such option", option);
    }
    return 0;
}

static int apply_setting(void *settings, const char *option, wfs_error *error)
{
    return wfs_settings_apply(settings, option, error);
}

int wfs_settings_apply_list(wfs_settings *settings, const char *list, wfs_error *error)
{
    return wfs_option_each(list, apply_setting, settings, error);
}

bool wfs_settings_copy_plainly(const wfs_settings *settings)
{
    return !settings->pin && !settings->copy && !settings->io && !settings->threads &&
           !settings->numa.strategy;
}

int wfs_settings_init(wfs_settings *settings, wfs_error *error)
{
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    const char *verbose = secure_getenv("WEIGHTFS_VERBOSE");
    *settings = (wfs_settings){
        .gpu_limit = INT64_MAX,
        .host_limit = wfs_min(memory, wfs_cgroup_memory()) / 4,
        .keep = DEFAULT_KEEP,
        .verbose = verbose && *verbose && strcmp(verbose, "0") != 0,
        .numa.home = wfs_numa_current_node(),
    };
    return wfs_option_each(secure_getenv("WEIGHTFS_TUNING"), apply_tuning, &settings->tuning,
                           error);
}
