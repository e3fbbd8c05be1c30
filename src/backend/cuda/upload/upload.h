/* An upload: one transfer to a GPU, by two paths at once.
 *
 * The sender, which is the calling thread, deals the layout out from a cursor: windows to the
 * mapped path, and slots of a ring to the staged one. Readers make those ready. Only readers touch
 * the sources, which can stall, and only the sender calls CUDA, whose locks would make readers
 * meet. The balancer shares the bytes between the paths, by what each achieves.
 *
 * Nobody waits on a lock or a condition: at the link's speed the ring turns over in a millisecond,
 * and on a virtual machine waking a few threads takes as long.
 *
 * The caller has the primary context current, and a hold on the side contexts. */
#pragma once

#include "backend/cuda/upload/balancer.h"
#include "backend/cuda/upload/mapper.h"
#include "backend/cuda/upload/queue.h"
#include "backend/cuda/upload/ring.h"

/* What an engine keeps for a GPU from one upload to the next. Each part has its own lock. */
typedef struct wfs_uploader {
    const wfs_gpu *gpu;
    wfs_pins pins;
    wfs_rings rings;
    wfs_queues queues;
    wfs_mapper mapper;
    _Atomic uint64_t recent_bytes; /* of the uploads since the link was last idle for long */
    pthread_mutex_t lock;          /* guards the balancer, of which each upload has a copy */
    wfs_balancer balancer;
} wfs_uploader;

/* GPU is borrowed until it is cleared. */
void wfs_uploader_init(wfs_uploader *uploader, const wfs_gpu *gpu);
/* If the GPU WAS_RESET, the streams and events are gone already. */
void wfs_uploader_clear(wfs_uploader *uploader, bool was_reset);

/* Whether the options ask for a path that needs the side context, or the load that TRANSFER belongs
 * to has at least BREAK_EVEN bytes for the processors that could do the work without it. */
bool wfs_upload_repays_side(const wfs_uploader *uploader, const wfs_transfer *transfer,
                            uint64_t (*break_even)(uint64_t processors));

/* One who uses a transfer's bytes as they arrive, and so frees their place for later ones. */
typedef struct wfs_consumer {
    /* Told that all before ARRIVED is there, it sets how far the transfer may be sent. */
    int (*consume)(void *context, uint64_t arrived, uint64_t *limit, wfs_error *error);
    void *context;
    uint64_t least; /* a transfer that is stopped before this has gained nothing */
} wfs_consumer;

/* Runs a transfer from its `done`, as wfs_backend's copy does. CONSUMER may be NULL. */
int wfs_upload(wfs_uploader *uploader, wfs_transfer *transfer, const wfs_consumer *consumer,
               const wfs_progress_hook *progress, wfs_error *error);
