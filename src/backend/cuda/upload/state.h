/* What the two paths of one upload share. upload.h explains the whole.
 *
 * Each struct here says who owns it. "The sender" is the thread that called the upload. */
#pragma once

#include "backend/cuda/upload/balancer.h"
#include "backend/cuda/upload/pins.h"
#include "backend/cuda/upload/queue.h"
#include "base/clock.h"
#include "base/size.h"

#define WFS_CACHE_LINE 64

/* Jobs, numbered in order. The sender deals and sends them, and readers take them. A count is never
 * ahead of the one before it. */
typedef struct wfs_upload_jobs {
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t dealt;
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t taken;
    _Alignas(WFS_CACHE_LINE) uint64_t sent;
} wfs_upload_jobs;

/* Set in `taken` once no more jobs may be taken. */
#define WFS_JOBS_CLOSED ((uint64_t)1 << 63)

static inline bool wfs_jobs_take(wfs_upload_jobs *jobs, uint64_t *number)
{
    while ((*number = jobs->taken) < jobs->dealt)
        if (atomic_compare_exchange_weak(&jobs->taken, number, *number + 1))
            return true;
    return false;
}

/* The jobs that are still to be sent. */
static inline uint64_t wfs_jobs_pending(const wfs_upload_jobs *jobs)
{
    uint64_t taken = jobs->taken;
    if (taken & WFS_JOBS_CLOSED)
        return (taken & ~WFS_JOBS_CLOSED) - jobs->sent;
    return jobs->dealt - jobs->sent;
}

/* The readers write this, and the sender reads it. Times are microseconds spent on staging. */
typedef struct wfs_reader_totals {
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t bytes;
    _Atomic uint64_t time;
    _Atomic uint64_t processor_time;
    _Atomic uint64_t direct_bytes;
    atomic_bool failed;
    wfs_error error; /* written by the reader that set `failed` */
} wfs_reader_totals;

/* Bytes of the layout, and why they are staged if they are. */
typedef struct wfs_span {
    uint64_t start;
    uint64_t end;
    wfs_reason reason;
} wfs_span;

#define WFS_MAX_SKIPPED 64

/* The sender's place in the layout. All before `at` has been dealt to a path, except the skipped
 * spans, which the mapped path has left to the staged one. */
typedef struct wfs_cursor {
    uint64_t at;
    uint64_t end;
    uint64_t limit;                    /* a consumer's, which `at` may not pass; or UINT64_MAX */
    wfs_span skipped[WFS_MAX_SKIPPED]; /* in order of their starts */
    size_t skipped_count;
} wfs_cursor;

/* The most that is dealt at once before a consumer, whose room has to last through several. */
#define WFS_CONSUMED_WINDOW (32 * WFS_MIB)

/* Whether something is left to deal, and the consumer has room for SIZE bytes of it. */
static inline bool wfs_cursor_may_deal(const wfs_cursor *cursor, uint64_t size)
{
    return cursor->at < cursor->end && cursor->at + size <= cursor->limit;
}

/* Leaves SPAN to the staged path. There is room for one from each window that has been dealt. */
void wfs_cursor_skip(wfs_cursor *cursor, wfs_span span);
/* Takes at most SIZE bytes for the staged path: of the first skipped span if there is one, and else
 * from the cursor, for that REASON. */
wfs_span wfs_cursor_cut(wfs_cursor *cursor, uint64_t size, wfs_reason reason);

/* The sender's account of what it has given the link. */
typedef struct wfs_link {
    wfs_queue *queue;
    wfs_balancer balancer;
    uint64_t sent; /* bytes, on both paths */
    wfs_traffic traffic;
    double noted_at; /* when the balancer last heard of it, and `sent` then */
    uint64_t noted_sent;
} wfs_link;

/* The balancer has heard of all so far, or is not to. */
static inline void wfs_link_mark(wfs_link *link)
{
    link->noted_at = wfs_now();
    link->noted_sent = link->sent;
}

typedef struct wfs_upload_state {
    wfs_reader_totals readers;

    /* Fixed, for all threads to read. */
    const wfs_gpu *gpu;
    const wfs_transfer *transfer;
    wfs_io io;
    size_t processors;

    wfs_cursor cursor;
    wfs_link link;
} wfs_upload_state;
