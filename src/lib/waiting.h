/* Calling a program's progress callback while the library waits for a remote source. */
#pragma once

#include "layout/transfer.h"
#include "source/interrupt.h"

/* It belongs to one thread. */
typedef struct wfs_waiting {
    wfs_progress_hook progress;
    uint64_t total;  /* bytes that are to be fetched; 0 if that is not known */
    bool is_stopped; /* for good, so that no fallback waits again */
    double called_at;
    uint64_t fetched_before;
    wfs_interrupt outer;
} wfs_waiting;

void wfs_waiting_begin(wfs_waiting *waiting, const wfs_progress_hook *progress);
void wfs_waiting_clear(wfs_waiting *waiting);

/* Declares NAME, which is the thread's interrupt hook until the end of the scope. A PROGRESS of
 * NULL stands for what the thread has given to wfs_when_waiting. */
#define WFS_WAITING(name, progress)                                                                \
    WFS_AUTO(wfs_waiting) name;                                                                    \
    wfs_waiting_begin(&(name), (progress))
