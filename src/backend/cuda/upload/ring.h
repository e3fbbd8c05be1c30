/* The staging rings of a GPU: pinned buffers that one request at a time fills and sends.
 *
 * The first requests get a large ring and later ones a small one, so a stalled source holds up
 * nobody else. Staging memory has a bound however many requests there are, unless they stall. */
#pragma once

#include "backend/cuda/driver/device.h"
#include "base/size.h"

#define WFS_MAX_SLOTS 256
/* Enough to fill a PCIe 5 link from the page cache. */
#define WFS_MAX_READERS 16

/* A request that finds every ring of its kind in use takes one of the next. */
typedef enum wfs_ring_kind {
    WFS_RING_DISK,
    WFS_RING_CACHE,
    WFS_RING_SMALL,
    WFS_RING_KINDS,
} wfs_ring_kind;

typedef struct wfs_ring {
    struct wfs_ring *next;
    uint64_t slot_size;
    char *slots; /* one after another, so that neighbours go in one copy */
    size_t capacity;
    size_t slot_count; /* the first of those, which its user goes round */
    size_t segment;    /* the slots that are pinned together, and the most that one copy can take */
    size_t tried;      /* the segments, from the first, that were offered for pinning */
    uint32_t pinned;   /* a bit for each */
    size_t readers;    /* the most that may fill it */
    wfs_ring_kind kind;
    CUdevice device;
} wfs_ring;

/* An engine's rings for one GPU. */
typedef struct wfs_rings {
    const wfs_gpu *gpu;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t returned;
    double returned_at;
    wfs_ring *spare;
    size_t counts[WFS_RING_KINDS];
} wfs_rings;

void wfs_rings_init(wfs_rings *rings, const wfs_gpu *gpu);
uint64_t wfs_ring_size(const wfs_gpu *gpu, wfs_ring_kind kind);
/* Waits for one if all are in use. */
int wfs_ring_take(wfs_rings *rings, wfs_ring_kind kind, const wfs_progress_hook *progress,
                  wfs_ring **ring, wfs_error *error);
/* Pins the ring as far as SLOT, before that is first sent. By then readers have faulted most of
 * those pages in, and a short copy never pays for the whole ring. What the driver refuses to pin,
 * it copies all the same, more slowly, and the process is told so once. */
void wfs_ring_pin(const wfs_gpu *gpu, wfs_ring *ring, size_t slot);
void wfs_ring_return(wfs_rings *rings, wfs_ring *ring);
/* Leaves them to the process's later engines. Unpinning one would wait for the program's kernels,
 * and hold up its launches. */
void wfs_rings_clear(wfs_rings *rings);
