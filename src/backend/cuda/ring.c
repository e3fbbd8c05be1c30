#include "backend/cuda/ring.h"

#include <sys/mman.h>

#include "base/clock.h"
#include "os/pages.h"
#include "os/threads.h"

/* Even on few processors, enough reads in flight to hide a slow source's latency. */
#define MIN_READERS 8
/* Enough to fill a PCIe 5 link from the page cache. */
#define MAX_READERS 16

/* Seconds. If no ring has come back for so long, their users are stalled, and more are made. */
#define STALL 2.0

typedef struct geometry {
    uint64_t chunk; /* a reader's unit; copies are larger, since neighbouring slots go together */
    uint64_t size;
    size_t readers;
    size_t rings;
} geometry;

/* With every reader's bounce buffer for O_DIRECT, these come to 96 + 3 * 40 + 32 * 0.8 MiB, which
 * keeps staging memory under 256 MiB. */
static const geometry geometries[WFS_RING_KINDS] = {
    /* The longest read that fits the bounce buffer at any alignment. */
    [WFS_RING_DISK] = {WFS_HUGE_PAGE - 64 * WFS_KIB, 64 * WFS_MIB, MAX_READERS, 1},
    /* Small enough to stay in the processor's cache, from where the link then takes the bytes. */
    [WFS_RING_CACHE] = {512 * WFS_KIB, 32 * WFS_MIB, MAX_READERS, 3},
    [WFS_RING_SMALL] = {128 * WFS_KIB, 512 * WFS_KIB, 2, 32},
};

/* Registering huge pages takes half as long as cuMemHostAlloc, and lets numa= place them. */
static int pin_slots(wfs_gpu *gpu, wfs_ring *ring, wfs_error *error)
{
    uint64_t size = ring->slot_count * ring->slot_size;
    char *slots = wfs_pages_new(size);
    if (!slots)
        return wfs_fail_memory(error);
    wfs_numa_place_memory(&gpu->settings.numa, slots, size);
    /* Where pinning does not stop copy-on-write (WSL2, gVisor), a fork would move us to new pages
     * and leave the GPU reading the old ones. */
    madvise(slots, size, MADV_DONTFORK);
    int result = wfs_cuda_check(gpu->cu, gpu->cu->MemHostRegister(slots, size, 0),
                                "pinning the staging buffers", error);
    if (result < 0) {
        wfs_pages_free(slots, size);
        return result;
    }
    ring->slots = slots;
    gpu->account.host_budget->staging[gpu->account.index] += size;
    return 0;
}

static void free_ring(wfs_gpu *gpu, wfs_ring *ring)
{
    uint64_t size = ring->slot_count * ring->slot_size;
    wfs_queue_clear(&ring->queue);
    if (ring->slots) {
        gpu->cu->MemHostUnregister(ring->slots);
        wfs_pages_free(ring->slots, size);
        gpu->account.host_budget->staging[gpu->account.index] -= size;
    }
    free(ring);
}

static geometry geometry_for(const wfs_settings *settings, wfs_ring_kind kind)
{
    geometry g = geometries[kind];
    if (kind == WFS_RING_CACHE) {
        g.chunk = settings->tuning.staged_chunk ? settings->tuning.staged_chunk : g.chunk;
        g.size = settings->tuning.staged_ring ? settings->tuning.staged_ring : g.size;
        /* One processor is left to the thread that feeds the GPU. */
        g.readers = wfs_min(wfs_max(wfs_processor_count() - 1, MIN_READERS), g.readers);
    }
    if (settings->threads)
        g.readers =
            kind == WFS_RING_SMALL ? wfs_min(settings->threads, g.readers) : settings->threads;
    return g;
}

static int make_ring(wfs_gpu *gpu, wfs_ring_kind kind, wfs_ring **made, wfs_error *error)
{
    geometry g = geometry_for(&gpu->settings, kind);
    wfs_ring *ring = calloc(1, sizeof(*ring));
    if (!ring)
        return wfs_fail_memory(error);
    ring->kind = kind;
    ring->slot_size = g.chunk;
    ring->slot_count = wfs_min(wfs_max(g.size / g.chunk, 2), WFS_MAX_SLOTS);
    ring->readers = wfs_min(g.readers, ring->slot_count);
    int result = pin_slots(gpu, ring, error);
    if (result == 0)
        result = wfs_queue_open(&ring->queue, gpu, 0, error);
    if (result == 0)
        *made = ring;
    else
        free_ring(gpu, ring);
    return result;
}

/* Gives a spare ring, or leave to make one (with RING NULL), or neither. */
static bool claim(wfs_gpu *gpu, wfs_ring_kind kind, double waiting_since, wfs_ring **ring)
{
    for (wfs_ring **link = &gpu->spare_rings; *link; link = &(*link)->next) {
        if ((*link)->kind == kind) {
            *ring = *link;
            *link = (*ring)->next;
            return true;
        }
    }
    bool is_stalled = wfs_now() - waiting_since > STALL && wfs_now() - gpu->returned_at > STALL;
    if (gpu->ring_counts[kind] >= geometries[kind].rings && !(is_stalled && kind == WFS_RING_SMALL))
        return false;
    gpu->ring_counts[kind]++;
    return true;
}

static bool claim_or_wait(wfs_gpu *gpu, wfs_ring_kind *kind, double waiting_since, wfs_ring **ring)
{
    WFS_LOCK(&gpu->lock);
    for (wfs_ring_kind next = *kind; next < WFS_RING_KINDS; next++) {
        if (claim(gpu, next, waiting_since, ring)) {
            *kind = next;
            return true;
        }
    }
    wfs_wait_until(&gpu->ring_returned, &gpu->lock, wfs_now() + WFS_PROGRESS_PERIOD);
    return false;
}

int wfs_ring_take(wfs_gpu *gpu, wfs_ring_kind kind, const wfs_progress_hook *progress,
                  wfs_ring **ring, wfs_error *error)
{
    *ring = NULL;
    for (double since = wfs_now(); !claim_or_wait(gpu, &kind, since, ring);)
        if (wfs_progress_stops(progress, 0, 1))
            return wfs_fail_stopped(error);
    int result = *ring ? 0 : make_ring(gpu, kind, ring, error);
    if (result < 0) {
        WFS_LOCK(&gpu->lock);
        gpu->ring_counts[kind]--;
    }
    return result;
}

void wfs_ring_return(wfs_gpu *gpu, wfs_ring *ring)
{
    WFS_LOCK(&gpu->lock);
    ring->next = gpu->spare_rings;
    gpu->spare_rings = ring;
    gpu->returned_at = wfs_now();
    pthread_cond_broadcast(&gpu->ring_returned);
}

void wfs_rings_free(wfs_gpu *gpu)
{
    while (gpu->spare_rings) {
        wfs_ring *ring = gpu->spare_rings;
        gpu->spare_rings = ring->next;
        free_ring(gpu, ring);
    }
}
