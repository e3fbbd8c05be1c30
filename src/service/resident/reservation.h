/* Making room for a resident copy, for which idle ones give way, and charging for it. */
#pragma once

#include "service/resident/resident.h"

/* Gives each replica SIZE. The caller has the table's lock. EAGAIN if MAY_UNPIN, and unpinning
 * could make the room. */
int wfs_reservation_take(wfs_resident *copy, uint64_t size, const wfs_memory *memory,
                         bool may_unpin, wfs_error *error);

/* Drops idle copies until the process can open COUNT descriptors and a few more, unless that would
 * not be enough. Takes the table's lock. */
void wfs_reserve_descriptors(wfs_residents *table, uint64_t count);

/* The caller of these has not the lock. The first has every GPU give up its pinned pages. The
 * second is for SIZE more bytes of a copy that is being built. */
void wfs_reservation_unpin(wfs_devices *devices, const wfs_progress_hook *progress);
int wfs_reservation_enlarge(wfs_resident *copy, uint64_t size, const wfs_memory *memory,
                            const wfs_progress_hook *progress, wfs_error *error);
