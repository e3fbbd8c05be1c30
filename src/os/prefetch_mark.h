/* The mark by which every process can tell that a file is being read into the page cache.
 *
 * A copy that finds it reads through that cache too, since past it the disk would deliver the same
 * bytes twice. The mark is a name in the abstract namespace of Unix sockets: unlike a lock on the
 * file it can hold nobody up, and it goes with its process. Nothing is ever sent to it. */
#pragma once

#include <stdbool.h>

/* Marks the file of FD until the descriptor that it returns is given to wfs_no_fork_close.
 * -EADDRINUSE if it is marked already. */
int wfs_prefetch_mark(int fd);
bool wfs_has_prefetch_mark(int fd);
