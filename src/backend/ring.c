#include "backend/ring.h"

#include "core/clock.h"
#include "core/pages.h"
#include "core/team.h"

/* A reader's unit. It and the ring are small so that the link takes the bytes from the processor's
 * cache; the copies are larger, since neighbouring slots are sent together. */
#define STAGED_CHUNK WFS_MIB
#define LARGE_RING (48 * WFS_MIB)
#define LARGE_RINGS 2

#define SMALL_CHUNK (256 * WFS_KIB)
#define SMALL_SLOTS 4
#define SMALL_READERS 2
#define SMALL_RINGS 32

/* Even on few processors, enough reads in flight to hide a slow source's latency. */
#define FEWEST_READERS 8
/* Enough to fill a PCIe 5 link from the page cache. */
#define MOST_READERS 16

/* A reader that uses O_DIRECT also has a bounce buffer of at most two chunks. */
_Static_assert(LARGE_RINGS *(LARGE_RING + MOST_READERS * 2 * STAGED_CHUNK) +
                       SMALL_RINGS * (SMALL_SLOTS + 2 * SMALL_READERS) * SMALL_CHUNK <
                   256 * WFS_MIB,
               "staging memory stays under 256 MiB");

/* Registering huge pages takes half as long as cuMemHostAlloc, and lets numa= place them. */
static int take_pinned(void *context, uint64_t size, uint64_t *base, wfs_error *error)
{
    wfs_gpu *gpu = context;
    WFS_TRY(wfs_host_provider.take(NULL, size, base, error));
    wfs_numa_place_memory(&gpu->settings.numa, wfs_pointer(*base), size);
    int result = wfs_cuda_check(gpu->cu, gpu->cu->MemHostRegister(wfs_pointer(*base), size, 0),
                                "pinning the staging buffers", error);
    if (result < 0)
        wfs_host_provider.give_back(NULL, *base, size);
    else
        gpu->account.ledger->staging[gpu->account.index] += size;
    return result;
}

static void give_back_pinned(void *context, uint64_t base, uint64_t size)
{
    wfs_gpu *gpu = context;
    gpu->cu->MemHostUnregister(wfs_pointer(base));
    wfs_host_provider.give_back(NULL, base, size);
    gpu->account.ledger->staging[gpu->account.index] -= size;
}

static void free_ring(wfs_ring *ring)
{
    wfs_queue_clear(&ring->queue);
    wfs_arena_clear(&ring->block);
    free(ring);
}
WFS_DEFINE_AUTOPTR(wfs_ring, free_ring)

static size_t reader_count(const wfs_settings *settings)
{
    /* One processor is left to the thread that feeds the GPU. */
    return settings->threads
               ? settings->threads
               : wfs_min(wfs_max(wfs_processor_count() - 1, FEWEST_READERS), MOST_READERS);
}

static int make_ring(wfs_gpu *gpu, bool small, wfs_ring **made, wfs_error *error)
{
    const wfs_tuning *tuning = &gpu->settings.tuning;
    uint64_t chunk = small                  ? SMALL_CHUNK
                     : tuning->staged_chunk ? tuning->staged_chunk
                                            : STAGED_CHUNK;
    uint64_t slots = (tuning->staged_ring ? tuning->staged_ring : LARGE_RING) / chunk;
    WFS_AUTOPTR(wfs_ring) ring = calloc(1, sizeof(*ring));
    if (!ring)
        return wfs_fail_memory(error);
    ring->small = small;
    ring->slot_count = small ? SMALL_SLOTS : wfs_min(wfs_max(slots, 2), WFS_MAX_SLOTS);
    ring->readers = wfs_min(reader_count(&gpu->settings), small ? SMALL_READERS : ring->slot_count);

    wfs_provider pinned = {take_pinned, give_back_pinned, gpu};
    WFS_TRY(wfs_arena_open(&ring->block, &pinned, ring->slot_count * chunk, error));
    ring->slots = wfs_arena_tile(&ring->block, ring->slot_count, chunk, WFS_DIRECT_ALIGNMENT);
    WFS_TRY(wfs_queue_open(&ring->queue, gpu, 0, error));
    *made = WFS_STEAL(ring);
    return 0;
}

/* Gives a spare ring, or leave to make one (with RING NULL), or neither. */
static bool claim(wfs_gpu *gpu, bool small, wfs_ring **ring)
{
    for (wfs_ring **link = &gpu->spare_rings; *link; link = &(*link)->next) {
        if ((*link)->small == small) {
            *ring = *link;
            *link = (*ring)->next;
            return true;
        }
    }
    if (gpu->ring_counts[small] == (small ? SMALL_RINGS : LARGE_RINGS))
        return false;
    gpu->ring_counts[small]++;
    return true;
}

static bool claim_or_wait(wfs_gpu *gpu, bool *small, wfs_ring **ring)
{
    WFS_LOCK(&gpu->lock);
    *small = !claim(gpu, false, ring);
    if (!*small || claim(gpu, true, ring))
        return true;
    wfs_wait_until(&gpu->ring_returned, &gpu->lock, wfs_now() + WFS_WATCH_PERIOD);
    return false;
}

int wfs_ring_take(wfs_gpu *gpu, const wfs_watch *watch, wfs_ring **ring, wfs_error *error)
{
    bool small;
    *ring = NULL;
    while (!claim_or_wait(gpu, &small, ring))
        if (wfs_watch_stops(watch, 0, 1))
            return wfs_fail_stopped(error);
    int result = *ring ? 0 : make_ring(gpu, small, ring, error);
    if (result < 0) {
        WFS_LOCK(&gpu->lock);
        gpu->ring_counts[small]--;
    }
    return result;
}

void wfs_ring_return(wfs_gpu *gpu, wfs_ring *ring)
{
    WFS_LOCK(&gpu->lock);
    ring->next = gpu->spare_rings;
    gpu->spare_rings = ring;
    pthread_cond_signal(&gpu->ring_returned);
}

void wfs_rings_free(wfs_gpu *gpu)
{
    while (gpu->spare_rings) {
        wfs_ring *ring = gpu->spare_rings;
        gpu->spare_rings = ring->next;
        free_ring(ring);
    }
}
