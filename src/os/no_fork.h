/* Descriptors that a forked child does not keep, as O_CLOEXEC does it for exec. In the child each
 * stays open on nothing, so that whatever owns its number can still close it. */
#pragma once

#include <stdbool.h>

/* False when memory runs out. */
bool wfs_no_fork_add(int fd);
/* Lets children have FD again. Any descriptor may be given to this and the next, or -1. */
void wfs_no_fork_remove(int fd);
/* The same, and closes it. */
void wfs_no_fork_close(int fd);
