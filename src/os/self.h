/* Starting this very program again, even after an upgrade has replaced its files.
 *
 * /proc/self/exe keeps the program. The loader would look for the library by its name, find that of
 * another build, and refuse it. So a daemon holds its library open, and offers that instead. */
#pragma once

#include <sys/types.h>

/* A daemon calls this as it starts: after it has closed what it inherited, and before it has
 * threads. The descriptor stays open for good. */
void wfs_self_hold_library(void);
/* Like wfs_spawn, for this program with one ARGUMENT. */
int wfs_self_spawn(const char *argument, int fd, int as_fd, pid_t *pid);
