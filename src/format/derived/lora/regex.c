#include "format/derived/lora/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/cleanup.h"
#include "base/text.h"
#include "format/derived/effort.h"

/* One step of a match may read all of a name. */
#define MAX_NAME 1024
/* Compiling takes about as long, and this also bounds the memory for compiled patterns. */
#define VISITS_TO_COMPILE 1000
/* For backtracking, in KiB. */
#define MAX_HEAP 16384

typedef struct wfs_regex {
    pcre2_code *code;
} wfs_regex;

WFS_DEFINE_AUTOPTR(pcre2_code, pcre2_code_free)
WFS_DEFINE_AUTOPTR(pcre2_match_data, pcre2_match_data_free)
WFS_DEFINE_AUTOPTR(pcre2_match_context, pcre2_match_context_free)

/* Both accept these, with different meanings. */
static const char *const false_friends[] = {"{,", "[:", "\\v", "\\Z"};

void wfs_regexes_clear(wfs_regexes *regexes)
{
    for (size_t i = 0; i < regexes->count; i++)
        pcre2_code_free(regexes->all[i].code);
    free(regexes->all);
    wfs_table_clear(&regexes->by_pattern);
    wfs_pool_clear(&regexes->patterns);
}

static int fail_pattern(const char *pattern, int code, wfs_error *error)
{
    PCRE2_UCHAR why[128];
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return wfs_fail_memory(error);
    pcre2_get_error_message(code, why, sizeof(why));
    return wfs_fail(error, EIO, "the regular expression %s cannot be used: %s", pattern,
                    (const char *)why);
}

/* Appends FRAMED, which is PATTERN in its frame. */
static int compile(wfs_regexes *regexes, const char *pattern, const char *framed, wfs_error *error)
{
    for (size_t i = 0; i < WFS_COUNT(false_friends); i++)
        if (strstr(pattern, false_friends[i]))
            return wfs_fail(error, EIO, "the regular expression %s cannot be used: it has %s",
                            pattern, false_friends[i]);
    int problem;
    PCRE2_SIZE at;
    *regexes->visits += VISITS_TO_COMPILE;
    WFS_AUTOPTR(pcre2_code) code = pcre2_compile(
        (PCRE2_SPTR)framed, PCRE2_ZERO_TERMINATED,
        PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP | PCRE2_AUTO_CALLOUT, &problem, &at, NULL);
    if (!code)
        return fail_pattern(pattern, problem, error);
    const char *key = wfs_pool_string(&regexes->patterns, framed);
    if (!key || !WFS_APPEND(regexes->all, regexes->count, (wfs_regex){WFS_STEAL(code)}) ||
        !wfs_table_set(&regexes->by_pattern, key, strlen(key), (uint32_t)regexes->count - 1))
        return wfs_fail_memory(error);
    return 0;
}

/* PCRE2's own limit is for one match, and an adapter may ask for millions. */
static int count_step(pcre2_callout_block *step, void *visits)
{
    return ++*(uint64_t *)visits > WFS_MAX_VISITS ? PCRE2_ERROR_MATCHLIMIT : 0;
}

int wfs_regex_match(wfs_regexes *regexes, const wfs_regex_frame *frame, const char *pattern,
                    wfs_slice name, wfs_slice *found, wfs_error *error)
{
    if (name.length > MAX_NAME)
        return wfs_fail(error, EIO, "its name is longer than the limit of %d", MAX_NAME);
    WFS_AUTOFREE char *framed = wfs_format("%s%s%s", frame->before, pattern, frame->after);
    if (!framed)
        return wfs_fail_memory(error);
    *regexes->visits += strlen(framed);
    if (*regexes->visits > WFS_MAX_VISITS)
        return fail_pattern(pattern, PCRE2_ERROR_MATCHLIMIT, error);
    uint32_t number = wfs_table_get(&regexes->by_pattern, framed, strlen(framed));
    if (number == WFS_ABSENT) {
        number = (uint32_t)regexes->count;
        WFS_TRY(compile(regexes, pattern, framed, error));
    }
    const pcre2_code *code = regexes->all[number].code;
    WFS_AUTOPTR(pcre2_match_data) data = pcre2_match_data_create_from_pattern(code, NULL);
    WFS_AUTOPTR(pcre2_match_context) context = pcre2_match_context_create(NULL);
    if (!data || !context)
        return wfs_fail_memory(error);
    pcre2_set_callout(context, count_step, regexes->visits);
    pcre2_set_heap_limit(context, MAX_HEAP);
    int groups = pcre2_match(code, (PCRE2_SPTR)name.bytes, name.length, 0,
                             frame->is_whole ? PCRE2_ENDANCHORED : 0, data, context);
    *found = (wfs_slice){0};
    if (groups == PCRE2_ERROR_NOMATCH)
        return 0;
    if (groups < 1)
        return fail_pattern(pattern, groups, error);
    const PCRE2_SIZE *last = pcre2_get_ovector_pointer(data) + 2 * (size_t)(groups - 1);
    *found = (wfs_slice){name.bytes + last[0], last[1] - last[0]};
    return 0;
}
