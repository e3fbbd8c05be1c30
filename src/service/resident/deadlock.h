/* Claims that would wait for ever: for a copy that their own thread is building, or whose builder
 * waits, through any others, for such a one. The caller has the table's lock. */
#pragma once

#include "service/resident/resident.h"

/* Notes that CLAIMANT is about to wait for COPY; EDEADLK if it must not. */
int wfs_claimant_begin_wait(wfs_resident *copy, uint64_t claimant, wfs_error *error);
void wfs_claimant_end_wait(wfs_residents *table, uint64_t claimant);
