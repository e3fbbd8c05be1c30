#include "backend/cuda/upload/ring.h"

#include <sys/mman.h>

#include "base/clock.h"
#include "base/text.h"
#include "os/pages.h"

/* A copy takes at most this share of a ring, which leaves most slots to the readers. */
#define SEGMENTS 16

/* Seconds. If no ring has come back for so long, their users are stalled, and more are made. */
#define STALL 2.0

typedef struct geometry {
    uint64_t chunk; /* a reader's unit; copies are larger, since neighbouring slots go together */
    uint64_t size;
    size_t readers;
    size_t rings;
} geometry;

/* With every reader's bounce buffer for O_DIRECT, these come to 80 + 2 * 72 + 32 * 0.8 MiB, which
 * keeps staging memory under 256 MiB. */
static const geometry geometries[WFS_RING_KINDS] = {
    /* The longest read that fits the bounce buffer at any alignment. */
    [WFS_RING_DISK] = {WFS_HUGE_PAGE - 64 * WFS_KIB, 48 * WFS_MIB, WFS_MAX_READERS, 1},
    [WFS_RING_CACHE] = {512 * WFS_KIB, 64 * WFS_MIB, WFS_MAX_READERS, 2},
    [WFS_RING_SMALL] = {128 * WFS_KIB, 512 * WFS_KIB, 2, 32},
};

static char *segment_start(const wfs_ring *ring, size_t segment)
{
    return ring->slots + wfs_min(segment * ring->segment, ring->capacity) * ring->slot_size;
}

static uint64_t segment_size(const wfs_ring *ring, size_t segment)
{
    return (uint64_t)(segment_start(ring, segment + 1) - segment_start(ring, segment));
}

static _Atomic uint64_t *counter(const wfs_gpu *gpu)
{
    return &gpu->account.host_budget->staging[gpu->account.index];
}

static uint64_t pinned_size(const wfs_ring *ring)
{
    uint64_t size = 0;
    for (size_t segment = 0; segment < ring->tried; segment++)
        if (ring->pinned & 1u << segment)
            size += segment_size(ring, segment);
    return size;
}

static void warn_unpinned(const wfs_gpu *gpu, CUresult refusal)
{
    static atomic_bool has_warned;
    wfs_error cause;
    wfs_cuda_check(gpu->cu, refusal, "pinning a staging buffer", &cause);
    if (!atomic_exchange(&has_warned, true))
        wfs_log("copies to the GPU will be several times slower: %s", cause.message);
}

/* Registering huge pages takes half as long as cuMemHostAlloc, and lets numa= place them. */
void wfs_ring_pin(const wfs_gpu *gpu, wfs_ring *ring, size_t slot)
{
    for (; ring->tried <= slot / ring->segment && wfs_sides_allow_allocation(); ring->tried++) {
        /* A ring outlives the side context. */
        WFS_AUTO(wfs_cuda_visit) visit = wfs_cuda_visit_begin(gpu->cu, gpu->primary);
        uint64_t size = segment_size(ring, ring->tried);
        CUresult result = gpu->cu->MemHostRegister(segment_start(ring, ring->tried), size,
                                                   CU_MEMHOSTREGISTER_PORTABLE);
        if (result != CUDA_SUCCESS) {
            warn_unpinned(gpu, result);
            continue;
        }
        ring->pinned |= 1u << ring->tried;
        *counter(gpu) += size;
    }
}

/* The rings of engines that have been freed. */
static struct {
    pthread_mutex_t lock;
    wfs_ring *first;
} left = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* One with the shape of WANTED, or NULL. */
static wfs_ring *take_left(const wfs_ring *wanted)
{
    WFS_LOCK(&left.lock);
    for (wfs_ring **link = &left.first, *ring; (ring = *link); link = &ring->next) {
        if (ring->device == wanted->device && ring->kind == wanted->kind &&
            ring->slot_size == wanted->slot_size && ring->capacity == wanted->capacity) {
            *link = ring->next;
            return ring;
        }
    }
    return NULL;
}

/* It is pinned no more if the primary context has been reset or released meanwhile. */
static bool is_still_pinned(const wfs_gpu *gpu, const wfs_ring *ring)
{
    unsigned type;
    return ring->pinned &&
           gpu->cu->PointerGetAttribute(
               &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
               (uintptr_t)segment_start(ring, __builtin_ctz(ring->pinned))) == CUDA_SUCCESS;
}

static geometry geometry_for(const wfs_settings *settings, wfs_ring_kind kind)
{
    geometry g = geometries[kind];
    if (kind == WFS_RING_CACHE) {
        g.chunk = settings->tuning.staged_chunk ? settings->tuning.staged_chunk : g.chunk;
        g.size = settings->tuning.staged_ring ? settings->tuning.staged_ring : g.size;
    }
    if (settings->threads && (kind != WFS_RING_SMALL || settings->threads < g.readers))
        g.readers = settings->threads;
    return g;
}

void wfs_rings_init(wfs_rings *rings, const wfs_gpu *gpu)
{
    *rings = (wfs_rings){gpu, PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&rings->returned);
}

uint64_t wfs_ring_size(const wfs_gpu *gpu, wfs_ring_kind kind)
{
    return geometry_for(&gpu->settings, kind).size;
}

static int make_ring(const wfs_gpu *gpu, wfs_ring_kind kind, wfs_ring **made, wfs_error *error)
{
    geometry g = geometry_for(&gpu->settings, kind);
    size_t count = wfs_min(wfs_max(g.size / g.chunk, 2), WFS_MAX_SLOTS);
    wfs_ring wanted = {.slot_size = g.chunk,
                       .capacity = count,
                       .segment = wfs_divide_up(count, SEGMENTS),
                       .readers = wfs_min(g.readers, count),
                       .kind = kind,
                       .device = gpu->device};
    if ((*made = take_left(&wanted))) {
        if (!is_still_pinned(gpu, *made))
            (*made)->tried = (*made)->pinned = 0;
        (*made)->readers = wanted.readers;
        *counter(gpu) += pinned_size(*made);
        return 0;
    }
    WFS_AUTOFREE wfs_ring *ring = malloc(sizeof(*ring));
    wanted.slots = ring ? wfs_pages_new(count * g.chunk) : NULL;
    if (!wanted.slots)
        return wfs_fail_memory(error);
    wfs_numa_place_memory(&gpu->settings.numa, wanted.slots, count * g.chunk);
    /* Where pinning does not stop copy-on-write (WSL2, gVisor), a fork would move us to new pages
     * and leave the GPU reading the old ones. */
    madvise(wanted.slots, count * g.chunk, MADV_DONTFORK);
    *ring = wanted;
    *made = WFS_STEAL(ring);
    return 0;
}

/* Gives a spare ring, or leave to make one (with RING NULL), or neither. */
static bool claim(wfs_rings *rings, wfs_ring_kind kind, double waiting_since, wfs_ring **ring)
{
    for (wfs_ring **link = &rings->spare; *link; link = &(*link)->next) {
        if ((*link)->kind == kind) {
            *ring = *link;
            *link = (*ring)->next;
            return true;
        }
    }
    bool is_stalled = wfs_now() - waiting_since > STALL && wfs_now() - rings->returned_at > STALL;
    if (rings->counts[kind] >= geometries[kind].rings && !(is_stalled && kind == WFS_RING_SMALL))
        return false;
    rings->counts[kind]++;
    return true;
}

static bool claim_or_wait(wfs_rings *rings, wfs_ring_kind *kind, double waiting_since,
                          wfs_ring **ring)
{
    WFS_LOCK(&rings->lock);
    for (wfs_ring_kind next = *kind; next < WFS_RING_KINDS; next++) {
        if (claim(rings, next, waiting_since, ring)) {
            *kind = next;
            return true;
        }
    }
    wfs_wait_until(&rings->returned, &rings->lock, wfs_now() + WFS_PROGRESS_PERIOD);
    return false;
}

int wfs_ring_take(wfs_rings *rings, wfs_ring_kind kind, const wfs_progress_hook *progress,
                  wfs_ring **ring, wfs_error *error)
{
    *ring = NULL;
    for (double since = wfs_now(); !claim_or_wait(rings, &kind, since, ring);)
        if (wfs_progress_stops(progress, 0, 1))
            return wfs_fail_stopped(error);
    int result = *ring ? 0 : make_ring(rings->gpu, kind, ring, error);
    if (result < 0) {
        WFS_LOCK(&rings->lock);
        rings->counts[kind]--;
    }
    return result;
}

void wfs_ring_return(wfs_rings *rings, wfs_ring *ring)
{
    WFS_LOCK(&rings->lock);
    ring->next = rings->spare;
    rings->spare = ring;
    rings->returned_at = wfs_now();
    pthread_cond_broadcast(&rings->returned);
}

void wfs_rings_clear(wfs_rings *rings)
{
    pthread_cond_destroy(&rings->returned);
    WFS_LOCK(&left.lock);
    while (rings->spare) {
        wfs_ring *ring = rings->spare;
        rings->spare = ring->next;
        *counter(rings->gpu) -= pinned_size(ring);
        ring->next = left.first;
        left.first = ring;
    }
}
