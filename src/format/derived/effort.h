/* What it has cost to open a derivation, with all those that it adds, and the limits on that. A
 * small file could otherwise ask for hours and for all the memory. */
#pragma once

#include "base/error.h"
#include "base/glob.h"

#define WFS_MAX_VISITS 100000000
/* To look for a tensor's neighbours, or to sort its name, costs as much as this many matches. */
#define WFS_VISITS_TO_JUDGE 8

/* Zero is none. */
typedef struct wfs_effort {
    uint64_t visits; /* of a tensor or a metadata key by a step */
    wfs_glob_meter matching;
} wfs_effort;

/* Fails if EFFORT, with the visits that are sure to come, or the MEMORY held is over its limit. */
int wfs_effort_check(const wfs_effort *effort, uint64_t visits_to_come, uint64_t memory,
                     wfs_error *error);
