/* The inside of the CUDA back end. The GPU's context is current in every function here. */
#pragma once

#include "backend/cuda/driver.h"
#include "backend/cuda/pace.h"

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
    wfs_settings settings;
    wfs_account account;
    bool host_tables;       /* a kernel can read any mapping of ours */
    bool is_integrated;     /* its memory is the host's */
    _Atomic double sent_at; /* when a copy last gave the link something */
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
    CUmodule module;
    CUfunction kernel;
    bool has_tried_kernel;

    pthread_mutex_t pins_lock; /* guards the rest, and is never held in the driver */
    pthread_cond_t pins_changed;
    struct wfs_pin *pins; /* the registered ones, least recently used first */
    struct wfs_pin **pins_end;
    atomic_size_t pin_count;
    size_t dropping; /* pins that have left the list, and still count against the limit */
    bool has_releaser;
    bool is_closing;
} wfs_gpu;

/* Runs a transfer from its `done`, as wfs_backend's copy does. */
int wfs_pump_run(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                 wfs_error *error);
