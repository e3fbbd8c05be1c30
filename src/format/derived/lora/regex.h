/* As much of Python's regular expressions as adapters use to name their modules.
 *
 * Only where a match can end is asked, never how it went. So a pattern is evaluated as it is read,
 * on the set of all places at once, with nothing to compile or allocate. It has classes, groups,
 * alternatives, repeats, anchors and lookaheads, and anything else is an error. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/slice.h"

/* Bit N stands for the place before byte N of a name. */
__extension__ typedef unsigned __int128 wfs_places;
#define WFS_MAX_MATCHED 127

static inline wfs_places wfs_place(size_t number)
{
    return (wfs_places)1 << number;
}

/* Fails unless NAME is ASCII, and short enough to be matched. */
int wfs_regex_check_name(wfs_slice name, wfs_error *error);
/* Moves PLACES in a NAME that has been checked to where PATTERN can end if it starts at one of
 * them. The work is added to VISITS, and ends at the limit on those. */
int wfs_regex_follow(const char *pattern, wfs_slice name, wfs_places *places, uint64_t *visits,
                     wfs_error *error);
