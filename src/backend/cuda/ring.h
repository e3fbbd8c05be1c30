/* The staging rings of a GPU: pinned buffers that one request at a time fills and sends.
 *
 * The first requests get a large ring and later ones a small one, so a stalled source holds up
 * nobody else. Staging memory has a bound however many requests there are, unless they stall. */
#pragma once

#include "backend/cuda/backend.h"
#include "base/size.h"

#define WFS_MAX_SLOTS 256

typedef struct wfs_ring {
    struct wfs_ring *next;
    uint64_t slot_size;
    char *slots; /* one after another, so that neighbours go in one copy */
    size_t slot_count;
    size_t readers;
    wfs_ring_kind kind;
    wfs_queue queue;
} wfs_ring;

/* Waits for one if all are in use. */
int wfs_ring_take(wfs_gpu *gpu, wfs_ring_kind kind, const wfs_progress_hook *progress,
                  wfs_ring **ring, wfs_error *error);
void wfs_ring_return(wfs_gpu *gpu, wfs_ring *ring);
void wfs_rings_free(wfs_gpu *gpu);
