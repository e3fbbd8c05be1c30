/* The inside of the CUDA back end, shared by its two paths. The GPU's context is current in every
 * function here. */
#pragma once

#include "backend/cuda/driver.h"

#define WFS_MAX_STREAMS 4
/* Batches of copies that may be in flight. */
#define WFS_QUEUE_DEPTH 8

/* A request that finds every ring of its kind in use takes one of the next. */
typedef enum wfs_ring_kind {
    WFS_RING_DISK,
    WFS_RING_CACHE,
    WFS_RING_SMALL,
    WFS_RING_KINDS,
} wfs_ring_kind;

typedef struct wfs_gpu {
    wfs_backend base;
    const wfs_cuda *cu;
    CUdevice device;
    wfs_settings settings;
    wfs_account account;
    bool host_tables;   /* a kernel can read any mapping of ours */
    bool is_integrated; /* its memory is the host's */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ring_returned;
    double returned_at;
    struct wfs_ring *spare_rings;
    size_t ring_counts[WFS_RING_KINDS];
    CUmodule module;
    CUfunction kernel;
    bool has_tried_kernel;

    pthread_mutex_t pins_lock;
    struct wfs_pin *pins;
} wfs_gpu;

/* Streams that take batches of copies in turn, and an event at the end of each batch. */
typedef struct wfs_queue {
    const wfs_cuda *cu;
    CUstream streams[WFS_MAX_STREAMS];
    size_t stream_count;
    CUevent events[WFS_QUEUE_DEPTH];
    uint64_t issued;
    uint64_t retired;
} wfs_queue;

int wfs_queue_open(wfs_queue *queue, const wfs_gpu *gpu, unsigned event_flags, wfs_error *error);
void wfs_queue_clear(wfs_queue *queue);
/* The stream of the batch being put together. */
CUstream wfs_queue_stream(const wfs_queue *queue);
/* Ends that batch. Fewer than WFS_QUEUE_DEPTH are in flight. */
int wfs_queue_issue(wfs_queue *queue, wfs_error *error);
/* Retires the oldest batch and returns 1, or returns 0 if it has not ended and WAIT is false. */
int wfs_queue_retire(wfs_queue *queue, bool wait, wfs_error *error);
/* Waits until nothing is in flight, on every stream even if one fails. */
int wfs_queue_drain(wfs_queue *queue, wfs_error *error);

/* Both run a transfer from its `done`, as wfs_backend's copy does. */
int wfs_copy_staged(wfs_gpu *gpu, wfs_transfer *transfer, wfs_io io,
                    const wfs_progress_hook *progress, wfs_error *error);
int wfs_copy_mapped(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                    wfs_error *error);
