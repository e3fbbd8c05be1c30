/* One copy to a GPU while it runs, shared by the loop in pump.c and the two paths.
 *
 * The sender, which is the calling thread, deals the layout out from a cursor: windows to the
 * mapped path, and slots of a ring to the staged one. Readers make those ready. Only readers touch
 * the sources, which can stall, and only the sender calls CUDA, whose locks would make readers
 * meet.
 *
 * Nobody waits on a lock or a condition: at the link's speed the ring turns over in a millisecond,
 * and on a virtual machine waking a few threads takes as long. What is not atomic here is the
 * sender's, or belongs to a job and passes with it. */
#pragma once

#include "backend/cuda/pins.h"
#include "backend/cuda/queue.h"
#include "backend/cuda/ring.h"

/* Windows that are dealt but not sent: the next is always ready when a registration ends. */
#define WFS_WINDOWS_AHEAD 3
#define WFS_MAX_SPANS 64
#define WFS_CACHE_LINE 64

/* Bytes of the layout. */
typedef struct wfs_span {
    uint64_t start;
    uint64_t end;
    wfs_reason reason;
} wfs_span;

/* Jobs, numbered in order. A count is never ahead of the one before it. */
typedef struct wfs_jobs {
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t dealt;
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t taken;
    _Alignas(WFS_CACHE_LINE) uint64_t sent;
} wfs_jobs;

/* A span whose bytes lie in order, and close together, in one file. */
typedef struct wfs_window {
    wfs_span span; /* with a reason if it has to be staged after all */
    wfs_pages pages;
    wfs_pin *pin;
    atomic_bool is_ready;
} wfs_window;

typedef struct wfs_slot {
    wfs_span span;
    atomic_bool is_ready;
} wfs_slot;

typedef struct wfs_pump {
    wfs_jobs window_jobs;
    wfs_jobs slot_jobs;

    /* The readers' sums of bytes staged, and of the microseconds that this took. */
    _Alignas(WFS_CACHE_LINE) _Atomic uint64_t read_bytes;
    _Atomic uint64_t read_time;
    _Atomic uint64_t processor_time;
    _Atomic uint64_t direct_bytes;
    atomic_bool failed;
    wfs_error error; /* written by the reader that set `failed` */

    wfs_gpu *gpu;
    wfs_transfer *transfer;
    wfs_io io;
    size_t processors;
    wfs_pace pace;
    wfs_queue *queue;
    const wfs_consumer *consumer;
    uint64_t cursor;
    uint64_t limit; /* the consumer's, which the cursor may not pass; or UINT64_MAX */
    uint64_t sent;  /* bytes, on both paths */
    wfs_traffic traffic;
    uint64_t staged_for[WFS_REASON_COUNT];

    wfs_reason unmappable; /* why nothing more of this copy can be mapped */
    wfs_side_need side_need;
    CUfunction kernel; /* that copies mapped pages, in the side context; NULL for a copy engine */
    CUresult refusal;
    double registering;   /* seconds in all */
    bool shares;          /* staging may take what could be mapped */
    bool keeps;           /* windows lie on a grid, where later copies find their pins */
    bool is_alone;        /* the GPU's mapper makes them, since starting a reader takes too long */
    bool is_paused;       /* mapping was, when the ring was last sized */
    uint64_t window_size; /* of the last one dealt */
    double noted_at;      /* the last step of the pace, and the count then */
    uint64_t noted_sent;
    wfs_window windows[WFS_WINDOWS_AHEAD];

    wfs_span spans[WFS_MAX_SPANS]; /* what lies behind the cursor and must be staged */
    size_t span_count;
    wfs_ring *ring;   /* NULL until something is staged */
    uint64_t arrived; /* slots, which are then free again */
    wfs_slot slots[WFS_MAX_SLOTS];
} wfs_pump;

/* The most that is dealt at once before a consumer, whose room has to last through several. */
#define WFS_CONSUMED_WINDOW (32 * WFS_MIB)

/* Whether something is left to deal, and the consumer has room for SIZE bytes of it. */
static inline bool wfs_pump_may_deal(const wfs_pump *pump, uint64_t size)
{
    return pump->cursor < pump->transfer->layout.length && pump->cursor + size <= pump->limit;
}

/* Set in `taken` once no more jobs may be taken, which `goal` then counts. */
#define WFS_JOBS_CLOSED ((uint64_t)1 << 63)

static inline bool wfs_jobs_take(wfs_jobs *jobs, uint64_t *number)
{
    while ((*number = jobs->taken) < jobs->dealt)
        if (atomic_compare_exchange_weak(&jobs->taken, number, *number + 1))
            return true;
    return false;
}

/* The jobs that are still to be sent. */
static inline uint64_t wfs_jobs_pending(const wfs_jobs *jobs)
{
    uint64_t taken = jobs->taken;
    return (taken & WFS_JOBS_CLOSED ? taken & ~WFS_JOBS_CLOSED : jobs->dealt) - jobs->sent;
}

/* mapped.c */

/* Chooses between the paths as far as the settings do. */
void wfs_mapped_begin(wfs_pump *pump);
/* Why what lies at the cursor is not offered to the mapped path now, if it is not. */
wfs_reason wfs_mapped_obstacle(const wfs_pump *pump);
/* Deals windows from the cursor, and leaves what lies between them to the staged path. */
void wfs_mapped_deal(wfs_pump *pump, size_t readers);
/* A reader's turn: false if there was no job. */
bool wfs_mapped_prepare(wfs_pump *pump);
/* Registers and sends the next window if it is ready and due, and returns 1; else 0. */
int wfs_mapped_send(wfs_pump *pump, wfs_error *error);
/* While the link is busy with the last of a series' piece, registers what the next may need. */
void wfs_mapped_look_ahead(wfs_pump *pump);
/* The bytes that should be in flight before the next window is registered; 0 if there is none. */
uint64_t wfs_mapped_backlog(const wfs_pump *pump);

/* staged.c */

/* Leaves SPAN to the staged path. There is room for one from each window that has been dealt. */
void wfs_staged_add(wfs_pump *pump, wfs_span span);
/* Deals free slots: first for the spans, then from the cursor as far as the mapped path allows. */
int wfs_staged_deal(wfs_pump *pump, size_t readers, const wfs_progress_hook *progress,
                    wfs_error *error);
/* A reader's turn: false if there was no job. */
bool wfs_staged_read(wfs_pump *pump, wfs_reading *reading);
/* Sends a batch of slots if one is ready and due, and returns 1; else 0. */
int wfs_staged_send(wfs_pump *pump, wfs_error *error);
