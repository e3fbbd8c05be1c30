/* Background calls: calls on a source, which may never return, made on threads that nobody has to
 * wait for.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Once one background call has taken its caller's patience, the others get this share of it. */
#define WFS_BACKGROUND_CALL_IMPATIENCE 0.01

/* Calls RUN once for each item, in order, on another thread. If one takes PATIENCE seconds, further
 * threads go on with the rest. Returns true when all have ended, or false when those that have not
 * are overdue. They go on, so RUN must own whatever it uses; only ITEMS itself is copied. Where no
 * thread can be had, the caller makes the calls. */
bool wfs_background_calls_run(void *const *items, size_t count, void (*run)(void *item),
                              double patience);
/* How many threads of this process are still on background calls. */
size_t wfs_background_calls_running(void);
