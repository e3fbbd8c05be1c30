/* Ending a read that waits for a slow source.
 *
 * Many callers share a source, and a read reaches it through layouts and decoders. So the wish to
 * stop belongs to the thread: whoever starts the work sets a hook for a scope, and whoever waits
 * asks it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"

/* Seconds that a wait may last before it asks again. */
#define WFS_INTERRUPT_PERIOD 0.02

typedef struct wfs_interrupt {
    bool (*is_due)(void *context); /* called on the thread that set it */
    void *context;
} wfs_interrupt;

/* Returns the thread's hook so far, which the end of WFS_INTERRUPTIBLE's scope restores. */
wfs_interrupt wfs_interrupt_set(wfs_interrupt hook);
void wfs_interrupt_restore(const wfs_interrupt *outer);
#define WFS_INTERRUPTIBLE(is_due, context)                                                         \
    __attribute__((cleanup(wfs_interrupt_restore), unused)) wfs_interrupt wfs_outer_interrupt =    \
        wfs_interrupt_set((wfs_interrupt){(is_due), (context)})

/* A hook for threads that work for another, whose context is an atomic_bool that it sets. */
bool wfs_is_flag_set(void *flag);

/* Whether this thread's work is no longer wanted. False if it has no hook. */
bool wfs_is_interrupted(void);

#define wfs_fail_interrupted(error, path)                                                          \
    wfs_fail((error), ECANCELED, "%s: reading it was stopped", (path))
