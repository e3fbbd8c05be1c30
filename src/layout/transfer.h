/* A transfer: a layout, and the address that each part of it goes to.
 *
 * The targets cover the layout from end to end, in order. Zero is an empty transfer. */
#pragma once

#include <weightfs/checkpoint.h>

#include "layout/layout.h"
#include "layout/settings.h"

typedef struct wfs_target {
    uint64_t offset; /* in the layout */
    uint64_t length;
    uint64_t address; /* or an offset into `buffer`, until a worker has opened that */
    uint64_t buffer;  /* the allocation: a driver refuses one copy across two, though they touch */
} wfs_target;

/* Bytes moved, by path. A service sums them for all its threads. */
typedef struct wfs_traffic {
    _Atomic uint64_t staged;
    _Atomic uint64_t mapped;
    _Atomic uint64_t kernel;
    _Atomic uint64_t direct;
} wfs_traffic;

typedef struct wfs_transfer {
    wfs_layout layout;
    wfs_target *targets;
    size_t target_count;
    uint64_t done; /* everything before this has arrived; a copy starts here and advances it */
    wfs_traffic traffic;
    bool wants_huge_pages; /* for a load into host memory: insist, though that takes one thread */
    bool stays_writable;   /* for a load: a client is going to fill the memory */
    /* Not 0 if the caller copies its one source piece by piece, and this is one piece. What is made
     * ready for the rest serves only those with the same number. */
    uint64_t series;
} wfs_transfer;

/* Asked on the thread that started a copy, every WFS_PROGRESS_PERIOD. Zero never stops it. */
typedef struct wfs_progress_hook {
    wfs_progress report;
    void *context;
} wfs_progress_hook;

/* Seconds: short enough that an interrupt feels immediate, long enough to cost nothing. */
#define WFS_PROGRESS_PERIOD 0.02

static inline bool wfs_progress_stops(const wfs_progress_hook *progress, uint64_t done,
                                      uint64_t total)
{
    return progress && progress->report && progress->report(progress->context, done, total) != 0;
}

#define wfs_fail_stopped(error) wfs_fail((error), ECANCELED, "the copy was stopped")

void wfs_transfer_clear(wfs_transfer *transfer);
/* Sends what the layout has gained since the last call to ADDRESS. */
int wfs_transfer_add_target(wfs_transfer *transfer, uint64_t buffer, uint64_t address,
                            wfs_error *error);
/* The target that holds OFFSET, which lies inside the layout. */
size_t wfs_transfer_seek(const wfs_transfer *transfer, uint64_t offset);
/* Before a transfer runs: holds its sources, and announces to them what is left of it. */
int wfs_transfer_prepare(wfs_transfer *transfer, const wfs_settings *settings,
                         const wfs_progress_hook *progress, wfs_error *error);
bool wfs_transfer_has_high_latency(const wfs_transfer *transfer);
/* The first line of what `verbose` says of a copy. */
void wfs_transfer_log(const wfs_transfer *transfer, const char *destination, uint64_t bytes,
                      double seconds, size_t processors);
void wfs_traffic_add(wfs_traffic *sum, const wfs_traffic *more);

/* Runs a transfer whose targets are host memory, on several threads. ZEROED says that the targets
 * are known to be zero. ECANCELED if the progress hook stops it. */
int wfs_transfer_fill(wfs_transfer *transfer, const wfs_settings *settings, bool zeroed,
                      const wfs_progress_hook *progress, wfs_error *error);
