/* What /proc/PID/stat says of a process. */
#pragma once

#include <stdbool.h>

/* A moment, in seconds since 1970, before which no mapping of this process was made. */
double wfs_process_began(void);
/* FD has that file open. A process has ended even if nobody has waited for it yet. */
bool wfs_process_has_ended(int fd);
