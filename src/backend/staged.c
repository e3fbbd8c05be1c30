/* The staged road: readers fill a ring of pinned slots, and the calling thread sends them.
 *
 * Chunk N is a window of the layout, whatever tensors that holds, and lies in slot N modulo the
 * ring. Only the sender calls CUDA, so the readers never meet in the driver's locks. */
#include <sched.h>

#include "backend/ring.h"
#include "core/clock.h"
#include "core/size.h"
#include "core/team.h"

/* A batch is at most this share of the ring, which leaves most slots to the readers. */
#define BATCHES_IN_RING 8
/* With this many batches in flight the link is busy, so the next waits until it is full. */
#define BUSY_DEPTH 2
#define FULL_DEPTH 3

typedef struct staging {
    wfs_transfer *transfer;
    wfs_ring *ring;
    wfs_io io;
    uint64_t start; /* of chunk 0 in the layout */
    uint64_t sent;
    uint64_t batch_ends[WFS_QUEUE_DEPTH];
    _Atomic uint64_t filled[WFS_MAX_SLOTS]; /* one more than the last chunk read into each slot */
    atomic_bool failed;

    pthread_mutex_t lock; /* guards the rest; only the sender changes `count` and `arrived` */
    pthread_cond_t slot_freed;
    pthread_cond_t slot_filled;
    uint64_t count; /* chunks to copy, which a stop lowers */
    uint64_t taken;
    uint64_t arrived;
    wfs_error error;
} staging;

static uint64_t offset_of(const staging *s, uint64_t chunk)
{
    return wfs_min(s->start + chunk * s->ring->slots.pitch, s->transfer->layout.length);
}

static char *slot_of(const staging *s, uint64_t chunk)
{
    return wfs_pointer(s->ring->slots.address + chunk % s->ring->slot_count * s->ring->slots.pitch);
}

static bool is_filled(const staging *s, uint64_t chunk)
{
    return chunk < s->count && s->filled[chunk % s->ring->slot_count] == chunk + 1;
}

static void read_chunks(void *context)
{
    staging *s = context;
    WFS_AUTO(wfs_reading) reading = {.io = s->io};
    WFS_LOCK(&s->lock);
    while (s->taken < s->count && !s->failed) {
        if (s->taken == s->arrived + s->ring->slot_count) {
            pthread_cond_wait(&s->slot_freed, &s->lock);
            continue;
        }
        uint64_t chunk = s->taken++;
        /* Each reader wakes the next, which spares the sender all wake-ups but one. */
        if (s->taken < s->arrived + s->ring->slot_count)
            pthread_cond_signal(&s->slot_freed);
        pthread_mutex_unlock(&s->lock);
        wfs_error error;
        uint64_t offset = offset_of(s, chunk);
        int result = wfs_read_ranges(&s->transfer->layout, offset, slot_of(s, chunk),
                                     offset_of(s, chunk + 1) - offset, &reading, &error);
        if (result == 0)
            s->filled[chunk % s->ring->slot_count] = chunk + 1;
        pthread_mutex_lock(&s->lock);
        if (result < 0 && !s->failed) {
            s->error = error;
            s->failed = true;
        }
        pthread_cond_signal(&s->slot_filled);
    }
    s->transfer->traffic.direct += reading.direct_bytes;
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

/* Polls while a batch is in flight: it ends sooner than a sleeping thread would wake. */
static int await(staging *s, double deadline, wfs_error *error)
{
    wfs_queue *queue = &s->ring->queue;
    if (queue->retired == queue->issued) {
        WFS_LOCK(&s->lock);
        if (!is_filled(s, s->sent) && !s->failed)
            wfs_wait_until(&s->slot_filled, &s->lock, deadline);
        return 0;
    }
    uint64_t end = s->batch_ends[queue->retired % WFS_QUEUE_DEPTH];
    int retired = wfs_queue_retire(queue, false, error);
    if (retired <= 0) {
        sched_yield();
        return retired;
    }
    WFS_LOCK(&s->lock);
    s->arrived = end;
    pthread_cond_signal(&s->slot_freed);
    return 0;
}

/* Lets the readers finish the chunks that they have, and take no more. */
static void wind_down(staging *s)
{
    WFS_LOCK(&s->lock);
    s->count = s->taken;
    pthread_cond_broadcast(&s->slot_freed);
}

static int send_chunks(staging *s, const wfs_watch *watch, wfs_error *error)
{
    double deadline = wfs_now() + WFS_WATCH_PERIOD;
    while (s->arrived < s->count && !s->failed) {
        uint64_t chunks = next_batch(s);
        WFS_TRY(chunks ? send_batch(s, chunks, error) : await(s, deadline, error));
        if (wfs_now() < deadline)
            continue;
        if (wfs_watch_stops(watch, offset_of(s, s->arrived), s->transfer->layout.length)) {
            wind_down(s);
            watch = NULL;
        }
        deadline = wfs_now() + WFS_WATCH_PERIOD;
    }
    return 0;
}

static int run(staging *s, const wfs_numa *numa, const wfs_watch *watch, wfs_error *error)
{
    wfs_team team;
    int result =
        wfs_team_start(&team, wfs_min(s->ring->readers, s->count), numa, read_chunks, s, error);
    if (result == 0)
        result = send_chunks(s, watch, error);
    wind_down(s);
    wfs_team_clear(&team);
    int drained = wfs_queue_drain(&s->ring->queue, result < 0 ? NULL : error);
    WFS_TRY(result);
    WFS_TRY(drained);
    return s->failed ? wfs_fail_with(error, &s->error) : 0;
}

int wfs_copy_staged(wfs_gpu *gpu, wfs_transfer *transfer, wfs_io io, const wfs_watch *watch,
                    wfs_error *error)
{
    if (transfer->done == transfer->layout.length)
        return 0;
    staging s = {.transfer = transfer,
                 .io = io,
                 .start = transfer->done,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .slot_freed = PTHREAD_COND_INITIALIZER};
    WFS_TRY(wfs_ring_take(gpu, watch, &s.ring, error));
    s.count = wfs_divide_up(transfer->layout.length - s.start, s.ring->slots.pitch);
    wfs_cond_init(&s.slot_filled);
    int result = run(&s, &gpu->settings.numa, watch, error);
    uint64_t done = offset_of(&s, s.arrived);
    pthread_cond_destroy(&s.slot_filled);
    wfs_ring_return(gpu, s.ring);
    WFS_TRY(result);
    transfer->traffic.staged += done - s.start;
    transfer->done = done;
    return done < transfer->layout.length ? wfs_fail_stopped(error) : 0;
}
