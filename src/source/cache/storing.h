/* Takes fetched runs to the cache's files, without holding up the network.
 *
 * Runs wait in line, in memory. One thread for each file writes them to the page cache, since a
 * file takes one write at a time anyway, and another flushes and records them. While the line is
 * full, fetchers wait for the writers, but not for a disk that holds those back: then their runs go
 * uncached, and a later load adds them. wfs_blocks.lock is held for each function. */
#pragma once

#include "source/cache/blocks.h"

/* Takes over a run whose request has ended, with its count in the object's `fetchers`. */
void wfs_storing_add(wfs_run *run);
/* The runs of one file that may be on their way, before more would only wait for its writer. */
unsigned wfs_storing_most_runs(void);
/* Whether there is something to write or to flush, and no thread at it. */
bool wfs_storing_is_due(void);
/* Does one write or one flush, which is due. */
void wfs_storing_work(void);
/* For a forked child. */
void wfs_storing_forget(void);
