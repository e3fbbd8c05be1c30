/* The ulimits and the scheduling of a service that starts on demand. Its starter's were meant for
 * that one process. */
#pragma once

#include <sys/types.h>

/* Both go as far as this process may, and are called before it has a second thread. */
void wfs_ulimits_raise(void);
/* Returns to the usual CPU mask, niceness, scheduling class, I/O priority and memory policy. */
void wfs_scheduling_reset(void);
/* The option of `ulimit` for a limit that fails with CODE, and is higher for the process CLIENT
 * than for this one; else NULL. */
const char *wfs_ulimit_to_blame(int code, pid_t client);
