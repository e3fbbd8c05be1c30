#include "format/derived/steps.h"

#include <math.h>

#include "decode/ops/list.h"
#include "decode/ops/narrow.h"
#include "format/files/index.h"
#include "format/io/head.h"
#include "format/pytorch/view.h"

#define VERSION 1
#define MAX_STEPS 4096
/* Room for a whole vocabulary as metadata. */
#define MAX_FILE (16 * WFS_MIB)
#define MAX_PATTERN 1024

static const struct {
    const char *key;
    const char *second; /* the one other key that it takes, or NULL */
} kinds[] = {
    [WFS_STEP_ADD] = {"add", "match"},
    [WFS_STEP_DROP] = {"drop"},
    [WFS_STEP_RENAME] = {"rename", "to"},
    [WFS_STEP_DEQUANTIZE] = {"dequantize", "to"},
    [WFS_STEP_CAST] = {"cast", "to"},
    [WFS_STEP_METADATA] = {"metadata"},
    [WFS_STEP_AVERAGE] = {"average", "weights"},
    [WFS_STEP_MERGE] = {"merge", "scale"},
};

void wfs_derivation_clear(wfs_derivation *derivation)
{
    json_decref(derivation->root);
    free(derivation->steps);
}

int wfs_fail_at_step(const char *path, size_t index, wfs_error *error)
{
    if (error->code == ENOMEM || error->code == ESTALE)
        return -error->code;
    return wfs_fail(error, EIO, "%s: step %zu: %s", path, index + 1, error->message);
}

size_t wfs_step_path_count(const wfs_step *step)
{
    return json_is_string(step->paths) ? 1 : json_array_size(step->paths);
}

static const json_t *one_of(const json_t *values, size_t which)
{
    return json_is_array(values) ? json_array_get(values, which) : values;
}

const char *wfs_step_path(const wfs_step *step, size_t which)
{
    return json_string_value(one_of(step->paths, which));
}

double wfs_step_weight(const wfs_step *step, size_t which)
{
    if (!step->weights)
        return 1.0 / (double)wfs_step_path_count(step);
    return json_number_value(one_of(step->weights, which));
}

static int read_string(json_t *object, const char *key, const char **string, wfs_error *error)
{
    const json_t *value = json_object_get(object, key);
    *string = json_string_value(value);
    if (!*string)
        return wfs_fail(error, EIO, "\"%s\" %s", key, value ? "takes a string" : "is missing");
    return 0;
}

static int read_glob(json_t *object, const char *key, const char **pattern, wfs_glob *glob,
                     wfs_error *error)
{
    WFS_TRY(read_string(object, key, pattern, error));
    if (strlen(*pattern) > MAX_PATTERN || !wfs_glob_parse(glob, wfs_slice_of(*pattern)))
        return wfs_fail(error, EIO, "\"%s\" is over the limit of %d bytes and %d stars", key,
                        MAX_PATTERN, WFS_MAX_STARS);
    return 0;
}

static bool is_second(const char *key)
{
    for (size_t i = 0; i < WFS_COUNT(kinds); i++)
        if (kinds[i].second && strcmp(key, kinds[i].second) == 0)
            return true;
    return false;
}

static int read_dtype(json_t *object, wfs_dtype *dtype, wfs_error *error)
{
    const char *name;
    WFS_TRY(read_string(object, "to", &name, error));
    *dtype = wfs_torch_dtype(wfs_slice_of(name)).dtype;
    for (wfs_dtype other = WFS_DTYPE_UNKNOWN + 1; other < WFS_DTYPE_COUNT; other++)
        *dtype = strcasecmp(name, wfs_dtype_describe(other)->name) == 0 ? other : *dtype;
    if (wfs_narrower_for(*dtype))
        return 0;
    return wfs_fail(error, EIO,
                    "\"to\" is %s, but must be one of F64, F32, F16, BF16, F8_E4M3, F8_E5M2, "
                    "F8_E4M3FNUZ and F8_E5M2FNUZ",
                    name);
}

static bool is_weight(const json_t *value)
{
    return json_is_number(value) && isfinite((float)json_number_value(value));
}

static int read_average(json_t *object, wfs_step *step, wfs_error *error)
{
    step->paths = json_object_get(object, "average");
    step->weights = json_object_get(object, "weights");
    size_t count = json_array_size(step->paths);
    bool has_paths = count && count <= WFS_MAX_AVERAGED;
    bool has_weights = json_array_size(step->weights) == count;
    for (size_t i = 0; i < count; i++) {
        has_paths &= json_is_string(json_array_get(step->paths, i));
        has_weights &= is_weight(json_array_get(step->weights, i));
    }
    if (!has_paths)
        return wfs_fail(error, EIO, "\"average\" takes a list of from 1 to %d paths",
                        WFS_MAX_AVERAGED);
    if (step->weights && !has_weights)
        return wfs_fail(error, EIO,
                        "\"weights\" takes a list of numbers that float32 can hold, one for each "
                        "of the %zu paths",
                        count);
    return 0;
}

static int read_path(json_t *object, wfs_step *step, wfs_error *error)
{
    const char *path;
    WFS_TRY(read_string(object, kinds[step->kind].key, &path, error));
    step->paths = json_object_get(object, kinds[step->kind].key);
    step->weights = json_object_get(object, "scale");
    if (step->weights && !is_weight(step->weights))
        return wfs_fail(error, EIO, "\"scale\" takes a number that float32 can hold");
    if (!json_object_get(object, "match"))
        return 0;
    return read_glob(object, "match", &step->pattern, &step->glob, error);
}

static int read_kind(json_t *object, wfs_step_kind *kind, wfs_error *error)
{
    if (!json_is_object(object) || !json_object_size(object))
        return wfs_fail(error, EIO, "a step is an object, such as {\"drop\": \"visual.*\"}");
    size_t found = 0;
    while (found < WFS_COUNT(kinds) && !json_object_get(object, kinds[found].key))
        found++;
    const char *key;
    const json_t *ignored;
    json_object_foreach(object, key, ignored)
    {
        if (found == WFS_COUNT(kinds) && (json_object_size(object) == 1 || !is_second(key)))
            return wfs_fail(error, EIO,
                            "the key \"%s\" is unknown here; a step is add, drop, rename, "
                            "dequantize, cast, merge, average or metadata, in lower case",
                            key);
        if (found < WFS_COUNT(kinds) && strcmp(key, kinds[found].key) != 0 &&
            (!kinds[found].second || strcmp(key, kinds[found].second) != 0))
            return wfs_fail(error, EIO, "the key \"%s\" is unknown beside \"%s\"", key,
                            kinds[found].key);
    }
    *kind = (wfs_step_kind)found;
    return found < WFS_COUNT(kinds) ? 0 : wfs_fail(error, EIO, "it does not say what to do");
}

static int read_step(json_t *object, wfs_step *step, wfs_error *error)
{
    const char *new_name;
    WFS_TRY(read_kind(object, &step->kind, error));
    if (step->kind == WFS_STEP_METADATA) {
        step->metadata = json_object_get(object, "metadata");
        if (!json_is_object(step->metadata))
            return wfs_fail(error, EIO, "\"metadata\" takes an object");
        return 0;
    }
    if (step->kind == WFS_STEP_AVERAGE)
        return read_average(object, step, error);
    if (step->kind == WFS_STEP_ADD || step->kind == WFS_STEP_MERGE)
        return read_path(object, step, error);
    WFS_TRY(read_glob(object, kinds[step->kind].key, &step->pattern, &step->glob, error));
    if (step->kind != WFS_STEP_RENAME)
        return step->kind == WFS_STEP_DROP ? 0 : read_dtype(object, &step->dtype, error);
    WFS_TRY(read_glob(object, "to", &new_name, &step->new_name, error));
    if (step->new_name.stars > step->glob.stars)
        return wfs_fail(error, EIO, "%s has more stars than %s", new_name, step->pattern);
    return 0;
}

static int check_top(json_t *root, const char *path, wfs_error *error)
{
    const json_t *version = json_object_get(root, "version");
    const json_t *steps = json_object_get(root, "steps");
    const char *key;
    const json_t *ignored;
    if (json_number_value(version) > VERSION)
        return wfs_fail(error, EIO,
                        "%s: its version is %g, and this weightfs reads only %d; upgrade it", path,
                        json_number_value(version), VERSION);
    json_object_foreach(root, key, ignored)
    {
        if (strcmp(key, "version") != 0 && strcmp(key, "steps") != 0)
            return wfs_fail(
                error, EIO,
                "%s: the key \"%s\" is unknown; there are only \"version\" and \"steps\"", path,
                key);
    }
    if (json_number_value(version) != VERSION || !json_array_size(steps))
        return wfs_fail(
            error, EIO,
            "%s: it should be {\"version\": %d, \"steps\": [...]}, with at least one step", path,
            VERSION);
    if (json_array_size(steps) > MAX_STEPS)
        return wfs_fail(error, EIO, "%s: more steps than the limit of %d", path, MAX_STEPS);
    return 0;
}

/* People write this file, so the advice that suits a download would mislead. */
static int check_not_empty(wfs_source *source, wfs_error *error)
{
    wfs_head head;
    WFS_TRY(wfs_head_read(source, &head, error));
    /* White space, the bytes of byte order marks, and the NUL that ends this. */
    static const char blanks[] = " \t\r\n\xef\xbb\xbf\xfe\xff";
    bool is_blank = head.length == wfs_source_size(source);
    for (size_t i = 0; is_blank && i < head.length; i++)
        is_blank = memchr(blanks, head.bytes[i], sizeof(blanks)) != NULL;
    if (!is_blank && !wfs_head_is_blank(&head))
        return 0;
    return wfs_fail(error, EIO,
                    "%s: this edit is empty; it should hold steps, as in "
                    "{\"version\": %d, \"steps\": [{\"add\": \"PATH\"}]}",
                    wfs_source_path(source), VERSION);
}

int wfs_derivation_read(wfs_derivation *derivation, wfs_source *source, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    WFS_TRY(check_not_empty(source, error));
    WFS_TRY(wfs_json_file_load(source, "a derivation", MAX_FILE, JSON_REJECT_DUPLICATES,
                               &derivation->root, error));
    WFS_TRY(check_top(derivation->root, path, error));
    const json_t *steps = json_object_get(derivation->root, "steps");
    derivation->count = json_array_size(steps);
    if (!(derivation->steps = calloc(derivation->count, sizeof(wfs_step))))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < derivation->count; i++)
        if (read_step(json_array_get(steps, i), &derivation->steps[i], error) < 0)
            return wfs_fail_at_step(path, i, error);
    return 0;
}
