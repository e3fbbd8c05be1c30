/* The ulimits of a service that starts on demand. Its starter's were meant for that one process. */
#pragma once

#include <sys/types.h>

/* As far as this process may. */
void wfs_ulimits_raise(void);
/* The option of `ulimit` for a limit that fails with CODE, and is higher for the process CLIENT
 * than for this one; else NULL. */
const char *wfs_ulimit_to_blame(int code, pid_t client);
