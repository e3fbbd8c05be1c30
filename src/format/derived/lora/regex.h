/* Python's regular expressions, by which adapters name their modules, matched by PCRE2. */
#pragma once

#include "base/error.h"
#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"

/* The patterns that have been compiled so far, which it owns. Set `visits`, to which the work is
 * added until that reaches its limit, and leave the rest zero. */
typedef struct wfs_regexes {
    uint64_t *visits;
    struct wfs_regex *all;
    size_t count;
    wfs_table by_pattern;
    wfs_pool patterns;
} wfs_regexes;

/* What a pattern is put between, and whether it has to reach the end of a name. It always starts
 * at the start. */
typedef struct wfs_regex_frame {
    const char *before;
    const char *after;
    bool is_whole;
} wfs_regex_frame;

void wfs_regexes_clear(wfs_regexes *regexes);
/* Sets FOUND to the last group that took part in the match, or to all of that if none did. Its
 * bytes are NULL if PATTERN does not match NAME. */
int wfs_regex_match(wfs_regexes *regexes, const wfs_regex_frame *frame, const char *pattern,
                    wfs_slice name, wfs_slice *found, wfs_error *error);
