/* The log of a daemon: one line for each load, eviction and failure.
 *
 * Lines go to stderr, which belongs to the process, so this state does too. They are written under
 * the service's locks, so a reader that has stalled is not waited for: its lines are left out, and
 * counted in the next one. The log's own lock is taken last. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* A service that starts on demand logs to a file that is named after its socket. */
#define WFS_LOG_SUFFIX ".log"

/* Also writes the lines to that file, which never passes a fixed size by more than a few of them.
 * Does nothing if the file cannot be made, or something else has its name. */
void wfs_log_open_file(const char *socket);
/* Whether PATH is such a file, of this user's. */
bool wfs_log_exists(const char *path);
/* After wfs_background_ready: makes that file stderr too, for warnings and for the GPUs' workers.
 */
void wfs_log_capture_stderr(void);

/* Escaped and shortened like an error's message. */
void wfs_log_event(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The same for what a client can cause at will, of which a flood is left out. */
void wfs_log_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));
