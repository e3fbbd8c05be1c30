/* The staged path: readers fill a ring of pinned slots, and the calling thread sends them.
 *
 * Chunk N is a window of the layout, whatever tensors that holds, and lies in slot N modulo the
 * ring. Only the sender calls CUDA, so the readers never meet in the driver's locks.
 *
 * Nobody waits on a lock or a condition. At the link's speed the whole ring turns over in half a
 * millisecond, and on a virtual machine waking a few threads takes as long. */
#include <sched.h>

#include "backend/cuda/ring.h"
#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

/* A batch is at most this share of the ring, which leaves most slots to the readers. */
#define BATCHES_IN_RING 8
/* With this many batches in flight the link is busy, so the next waits until it is full. */
#define BUSY_DEPTH 2
#define FULL_DEPTH 3

/* Seconds. A wait that outlasts the first is for a disk, and goes on in naps up to the second. */
#define MAX_SPIN 500e-6
#define MAX_NAP 2e-3

/* Set in `taken` once no more chunks may be taken. */
#define CLOSED ((uint64_t)1 << 63)
#define CACHE_LINE 64
#define DISK_SAMPLES 8

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it keeps the counters apart */
typedef struct staging {
    wfs_transfer *transfer;
    wfs_ring *ring;
    wfs_io io;
    uint64_t start; /* of chunk 0 in the layout */
    uint64_t count;
    atomic_bool failed;
    wfs_error error; /* written by the reader that set `failed` */
    _Atomic uint64_t direct;

    _Alignas(CACHE_LINE) _Atomic uint64_t taken;
    _Alignas(CACHE_LINE) _Atomic uint64_t arrived;
    /* One more than the last chunk read into each slot. */
    _Alignas(CACHE_LINE) _Atomic uint64_t filled[WFS_MAX_SLOTS];

    uint64_t sent; /* this and the rest are the sender's own */
    uint64_t goal; /* `count`, or fewer after a stop */
    uint64_t batch_ends[WFS_QUEUE_DEPTH];
} staging;

/* One turn of a wait that began at SINCE. */
static void pause_since(double since)
{
    double waited = wfs_now() - since;
    double nap = waited / 8 < MAX_NAP ? waited / 8 : MAX_NAP;
    if (waited < MAX_SPIN)
        sched_yield();
    else
        wfs_sleep(nap);
}

static uint64_t offset_of(const staging *s, uint64_t chunk)
{
    return wfs_min(s->start + chunk * s->ring->slot_size, s->transfer->layout.length);
}

static char *slot_of(const staging *s, uint64_t chunk)
{
    return s->ring->slots + chunk % s->ring->slot_count * s->ring->slot_size;
}

static bool is_filled(const staging *s, uint64_t chunk)
{
    return s->filled[chunk % s->ring->slot_count] == chunk + 1;
}

/* Waits for the next chunk's slot; false when there is none to read. */
static bool take_chunk(staging *s, uint64_t *chunk)
{
    for (double since = wfs_now(); (*chunk = s->taken) < s->count;) {
        if (*chunk >= s->arrived + s->ring->slot_count)
            pause_since(since);
        else if (atomic_compare_exchange_weak(&s->taken, chunk, *chunk + 1))
            return true;
    }
    return false;
}

static void read_chunks(void *context)
{
    staging *s = context;
    WFS_AUTO(wfs_reading) reading = {.io = s->io};
    wfs_error error;
    for (uint64_t chunk; !s->failed && take_chunk(s, &chunk);) {
        uint64_t offset = offset_of(s, chunk);
        if (wfs_read_ranges(&s->transfer->layout, offset, slot_of(s, chunk),
                            offset_of(s, chunk + 1) - offset, &reading, &error) == 0)
            s->filled[chunk % s->ring->slot_count] = chunk + 1;
        else if (!atomic_exchange(&s->failed, true))
            s->error = error;
    }
    s->direct += reading.direct_bytes;
}

/* How many chunks to send now. */
static uint64_t next_batch(const staging *s)
{
    const wfs_ring *ring = s->ring;
    uint64_t depth = ring->queue.issued - ring->queue.retired;
    uint64_t most = wfs_min(wfs_max(ring->slot_count / BATCHES_IN_RING, 1),
                            ring->slot_count - s->sent % ring->slot_count);
    uint64_t ready = 0;
    while (ready < most && is_filled(s, s->sent + ready))
        ready++;
    return depth < (ready == most ? FULL_DEPTH : BUSY_DEPTH) ? ready : 0;
}

static int send_batch(staging *s, uint64_t chunks, wfs_error *error)
{
    wfs_queue *queue = &s->ring->queue;
    const char *from = slot_of(s, s->sent);
    uint64_t at = offset_of(s, s->sent);
    uint64_t end = offset_of(s, s->sent + chunks);
    for (size_t i = wfs_transfer_seek(s->transfer, at); at < end; i++) {
        const wfs_target *target = &s->transfer->targets[i];
        uint64_t length = wfs_min(end, target->offset + target->length) - at;
        WFS_CUDA_TRY(queue->cu, "copying",
                     MemcpyHtoDAsync(target->address + (at - target->offset), from, length,
                                     wfs_queue_stream(queue)));
        from += length;
        at += length;
    }
    s->sent += chunks;
    s->batch_ends[queue->issued % WFS_QUEUE_DEPTH] = s->sent;
    return wfs_queue_issue(queue, error);
}

/* Sends a batch or retires one, and returns 1; or returns 0 if neither is due. */
static int advance(staging *s, wfs_error *error)
{
    wfs_queue *queue = &s->ring->queue;
    uint64_t chunks = next_batch(s);
    if (chunks) {
        WFS_TRY(send_batch(s, chunks, error));
        return 1;
    }
    uint64_t end = s->batch_ends[queue->retired % WFS_QUEUE_DEPTH];
    int retired = queue->retired < queue->issued ? wfs_queue_retire(queue, false, error) : 0;
    if (retired > 0)
        s->arrived = end;
    return retired;
}

/* Lets the readers finish the chunks that they have, and take no more. */
static void wind_down(staging *s)
{
    s->goal = atomic_fetch_or(&s->taken, CLOSED) & ~CLOSED;
}

static int send_chunks(staging *s, const wfs_progress_hook *progress, wfs_error *error)
{
    double since = wfs_now();
    double deadline = since + WFS_PROGRESS_PERIOD;
    while (s->arrived < s->goal && !s->failed) {
        int advanced = advance(s, error);
        WFS_TRY(advanced);
        if (advanced)
            since = wfs_now();
        else
            pause_since(since);
        if (wfs_now() < deadline)
            continue;
        if (wfs_progress_stops(progress, offset_of(s, s->arrived), s->transfer->layout.length)) {
            wind_down(s);
            progress = NULL;
        }
        deadline = wfs_now() + WFS_PROGRESS_PERIOD;
    }
    return 0;
}

static int run(staging *s, const wfs_numa *numa, const wfs_progress_hook *progress,
               wfs_error *error)
{
    wfs_thread_group group;
    int result = wfs_thread_group_start(&group, wfs_min(s->ring->readers, s->count), numa,
                                        read_chunks, s, error);
    if (result == 0)
        result = send_chunks(s, progress, error);
    wind_down(s);
    wfs_thread_group_clear(&group);
    int drained = wfs_queue_drain(&s->ring->queue, result < 0 ? NULL : error);
    WFS_TRY(result);
    WFS_TRY(drained);
    return s->failed ? wfs_fail_with(error, &s->error) : 0;
}

/* Whether a sample of what is left will have to come from the disk. */
static bool needs_disk(const wfs_transfer *transfer, wfs_io io)
{
    const wfs_layout *layout = &transfer->layout;
    uint64_t step = (layout->length - transfer->done) / DISK_SAMPLES;
    bool cached = io != WFS_IO_DIRECT;
    for (uint64_t i = 0; cached && i < DISK_SAMPLES; i++) {
        uint64_t at = transfer->done + i * step + step / 2;
        size_t index = wfs_layout_seek(layout, at);
        const wfs_range *range = index < layout->range_count ? &layout->ranges[index] : NULL;
        wfs_source *source = range ? layout->sources[range->source] : NULL;
        if (!range || range->decoder != WFS_PLAIN || wfs_source_hold(source, NULL) < 0)
            continue;
        cached = wfs_source_is_cached(source, range->from + wfs_sub_sat(at, range->offset), 1);
        wfs_source_release(source);
    }
    return !cached;
}

int wfs_copy_staged(wfs_gpu *gpu, wfs_transfer *transfer, wfs_io io,
                    const wfs_progress_hook *progress, wfs_error *error)
{
    if (transfer->done == transfer->layout.length)
        return 0;
    staging s = {.transfer = transfer, .io = io, .start = transfer->done};
    wfs_ring_kind kind = needs_disk(transfer, io) ? WFS_RING_DISK : WFS_RING_CACHE;
    WFS_TRY(wfs_ring_take(gpu, kind, progress, &s.ring, error));
    s.goal = s.count = wfs_divide_up(transfer->layout.length - s.start, s.ring->slot_size);
    int result = run(&s, &gpu->settings.numa, progress, error);
    uint64_t done = offset_of(&s, s.arrived);
    wfs_ring_return(gpu, s.ring);
    WFS_TRY(result);
    transfer->traffic.staged += done - s.start;
    transfer->traffic.direct += s.direct;
    transfer->done = done;
    return done < transfer->layout.length ? wfs_fail_stopped(error) : 0;
}
