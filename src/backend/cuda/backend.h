/* The inside of the CUDA back end. The GPU's primary context is current in every function here,
 * and a copy holds the side contexts from its beginning to its end. */
#pragma once

#include "backend/cuda/driver.h"
#include "backend/cuda/pace.h"
#include "backend/cuda/side.h"

/* A request that finds every ring of its kind in use takes one of the next. */
typedef enum wfs_ring_kind {
    WFS_RING_DISK,
    WFS_RING_CACHE,
    WFS_RING_SMALL,
    WFS_RING_KINDS,
} wfs_ring_kind;

typedef struct wfs_mapper wfs_mapper;

typedef struct wfs_gpu {
    wfs_backend base;
    const wfs_cuda *cu;
    CUdevice device;
    CUcontext primary;
    wfs_side *side;
    wfs_settings settings;
    wfs_account account;
    bool host_tables;              /* a kernel can read any mapping of ours */
    bool is_integrated;            /* its memory is the host's */
    bool may_register_files;       /* the kernel module does them no harm */
    _Atomic uint64_t recent_bytes; /* of the copies since the link was last idle for long */
    _Atomic double sent_at;        /* when a copy last gave the link something */
    unsigned long long context_id;
    pthread_mutex_t series_lock; /* held through a piece, or two would register the same pages */
    wfs_mapper *mapper;          /* made for the first */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ring_returned;
    double returned_at;
    struct wfs_ring *spare_rings;
    size_t ring_counts[WFS_RING_KINDS];
    struct wfs_queue *spare_queues;
    wfs_pace pace;

    pthread_mutex_t pins_lock; /* guards the rest, and is never held in the driver */
    pthread_cond_t pins_changed;
    struct wfs_pin *pins; /* the registered ones, least recently used first */
    struct wfs_pin **pins_end;
    atomic_size_t pin_count;
    size_t dropping; /* pins that have left the list, and still count against the limit */
    _Atomic CUdeviceptr spare_scratch;
    bool has_releaser;
    bool is_closing;
} wfs_gpu;

/* Our streams, events, memory and registrations then went with the old context. */
static inline bool wfs_gpu_was_reset(const wfs_gpu *gpu)
{
    return wfs_cuda_context_id(gpu->cu) != gpu->context_id;
}

/* How much a transfer wants the side context. */
typedef enum wfs_side_need {
    WFS_SIDE_IF_READY, /* it would be over before one was made */
    WFS_SIDE_SOON,     /* it does without meanwhile */
    WFS_SIDE_FIRST,    /* the options ask for a path that needs one */
} wfs_side_need;

wfs_side_need wfs_side_need_of(const wfs_gpu *gpu, const wfs_transfer *transfer);

/* One who uses a transfer's bytes as they arrive, and so frees their place for later ones. */
typedef struct wfs_consumer {
    /* Told that all before ARRIVED is there, it sets how far the transfer may be sent. */
    int (*consume)(void *context, uint64_t arrived, uint64_t *limit, wfs_error *error);
    void *context;
    uint64_t least; /* a transfer that is stopped before this has gained nothing */
} wfs_consumer;

/* Runs a transfer from its `done`, as wfs_backend's copy does. CONSUMER may be NULL. */
int wfs_pump_run(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_consumer *consumer,
                 const wfs_progress_hook *progress, wfs_error *error);
/* The same, but it also ends, with no error, as soon as the side context is ready. */
int wfs_pump_run_until_side(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                            wfs_error *error);
