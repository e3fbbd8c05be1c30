/* How long a copy's readers wait for the network and the disk, which the option `verbose` reports.
 *
 * A read reaches its source through layouts and decoders, so as with an interrupt the account
 * belongs to the thread: a reader names it for a scope, and each read adds to it. Without one, no
 * clock is read. A wait is the time that a read spends asleep, so one that the page cache serves
 * has none. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef enum wfs_wait_kind {
    WFS_WAIT_NETWORK,
    WFS_WAIT_DISK,
    WFS_WAIT_KINDS,
} wfs_wait_kind;

/* Zero is none. Threads may share it. */
typedef struct wfs_waits {
    _Atomic uint64_t microseconds[WFS_WAIT_KINDS];
} wfs_waits;

/* Makes WAITS, which may be NULL, this thread's account until the end of the scope. */
#define WFS_COUNT_WAITS(waits)                                                                     \
    __attribute__((cleanup(wfs_waits_restore), unused)) wfs_waits *wfs_outer_waits =               \
        wfs_waits_set(waits)
wfs_waits *wfs_waits_set(wfs_waits *waits);
void wfs_waits_restore(wfs_waits *const *outer);

typedef struct wfs_wait {
    wfs_waits *account; /* or NULL */
    wfs_wait_kind kind;
    double off_processor; /* this and the next are the thread's so far */
    long sleeps;
} wfs_wait;

/* Counts the rest of the scope as a read of that KIND. One inside it is part of it. */
#define WFS_TIME_READ(kind)                                                                        \
    __attribute__((cleanup(wfs_wait_end), unused)) wfs_wait wfs_this_wait = wfs_wait_begin(kind)
wfs_wait wfs_wait_begin(wfs_wait_kind kind);
void wfs_wait_end(const wfs_wait *wait);

/* Logs what each of so many READERS has waited, on average. */
void wfs_waits_log(const wfs_waits *waits, size_t readers);
