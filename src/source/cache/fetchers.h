/* The threads that fetch runs and store them, one for each connection and up to two more for the
 * disk. They start as there is work, and end when idle. wfs_blocks.lock is held for each function.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Has a fetcher look for work, with up to CONNECTIONS in use. Fails only if there is none. */
int wfs_fetchers_wake(unsigned connections, wfs_error *error);
/* For a forked child, which has none. */
void wfs_fetchers_forget(void);

extern _Atomic uint64_t wfs_fetched_bytes;
extern _Atomic uint64_t wfs_fetched_runs;
