/* Going into the background, so that the command returns only when the mount answers.
 * fuse_daemonize would report success before that. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

/* Forks. The child gets 0 and in READY a descriptor for wfs_background_ready, and keeps no other
 * but the standard three and KEEP. The parent waits, and gets 1 and the exit status to end with. */
int wfs_background_fork(int keep, int *ready, int *status, wfs_error *error);
/* Lets the parent return. From here on, stderr goes to the system log unless it is a file. */
void wfs_background_ready(int ready);
/* Closes every descriptor but the standard three, A and B. No other thread is running. */
void wfs_close_all_but(int a, int b);
/* Runs WORK(CONTEXT) in a process that ours can neither wait for nor get a signal from, whatever
 * program it becomes. That has a session of its own, blocks all signals, and has /dev/null for the
 * standard descriptors, but for stderr if it KEEPS_STDERR. Of the others it has only A and B. No
 * other thread is running. If the system is at a limit, nothing happens. */
void wfs_detach(void (*work)(void *), void *context, bool keeps_stderr, int a, int b);
/* Starts PROGRAM with no signal blocked, and with our FD as its AS_FD. If DETACHED, it also has a
 * session of its own and ignores no signal. Returns 0 or an errno, as posix_spawn does. */
int wfs_spawn(const char *program, char *const arguments[], int fd, int as_fd, bool detached,
              pid_t *pid);
