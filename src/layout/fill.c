/* Runs a transfer into host memory: threads read straight into the destination. */
#include <stdatomic.h>

#include "base/clock.h"
#include "base/size.h"
#include "base/waits.h"
#include "layout/transfer.h"
#include "os/parallel.h"
#include "os/threads.h"
#include "source/interrupt.h"

/* Large enough that system calls cost nothing, small enough that threads end together. */
#define CHUNK (16 * WFS_MIB)
/* Less than this is read sooner than another thread gets going. */
#define BYTES_PER_THREAD (64 * WFS_MIB)
/* Page faults and memory bandwidth give little more beyond this. */
#define DEFAULT_THREADS 8
/* Threads that mostly wait cost little, so a source with high latency gets many, and each a chunk
 * that is soon fetched. */
#define WAITING_THREADS 16
#define WAITING_CHUNK (4 * WFS_MIB)

typedef struct filling {
    const wfs_transfer *transfer;
    const wfs_progress_hook *progress;
    wfs_io io;
    bool zeroed;
    uint64_t chunk;
    pthread_t caller;
    atomic_bool is_stopped;
    _Atomic uint64_t filled;
    _Atomic uint64_t direct_bytes;
    wfs_waits *waits; /* NULL unless they are wanted */
} filling;

static int fill_window(const wfs_transfer *transfer, uint64_t at, uint64_t end,
                       wfs_reading *reading, wfs_error *error)
{
    for (size_t i = wfs_transfer_seek(transfer, at); at < end; i++) {
        const wfs_target *target = &transfer->targets[i];
        uint64_t length = wfs_min(end, target->offset + target->length) - at;
        void *to = wfs_pointer(target->address + (at - target->offset));
        WFS_TRY(wfs_read_ranges(&transfer->layout, at, to, length, reading, error));
        at += length;
    }
    return 0;
}

/* Only the caller's thread may ask the progress hook. The others learn its answer. */
static bool is_stopped(void *context)
{
    filling *f = context;
    uint64_t filled = f->filled;
    uint64_t total = f->transfer->layout.length;
    if (!f->is_stopped && filled < total && pthread_equal(pthread_self(), f->caller))
        f->is_stopped = wfs_progress_stops(f->progress, filled, total);
    return f->is_stopped;
}

static int fill_chunk(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    filling *f = context;
    WFS_INTERRUPTIBLE(is_stopped, f);
    WFS_COUNT_WAITS(f->waits);
    wfs_reading *reading = scratch;
    reading->io = f->io;
    reading->zeroed = f->zeroed;
    reading->direct_bytes = 0;
    uint64_t start = f->transfer->done + number * f->chunk;
    uint64_t end = wfs_min(start + f->chunk, f->transfer->layout.length);
    int result = fill_window(f->transfer, start, end, reading, error);
    f->filled += end - start;
    f->direct_bytes += reading->direct_bytes;
    return result;
}

static void clear_reading(void *scratch)
{
    wfs_reading_clear(scratch);
}

int wfs_transfer_fill(wfs_transfer *transfer, const wfs_settings *settings, bool zeroed,
                      const wfs_progress_hook *progress, wfs_error *error)
{
    double began = wfs_now();
    WFS_TRY(wfs_transfer_prepare(transfer, settings, progress, error));
    filling f = {
        transfer, progress, settings->io, zeroed, CHUNK, pthread_self(), .filled = transfer->done};
    wfs_waits waits = {0};
    f.waits = settings->verbose ? &waits : NULL;
    uint64_t left = transfer->layout.length - transfer->done;
    uint64_t threads = wfs_min(wfs_divide_up(left, BYTES_PER_THREAD),
                               settings->threads ? settings->threads : DEFAULT_THREADS);
    if (wfs_transfer_has_high_latency(transfer)) {
        f.chunk = WAITING_CHUNK;
        threads = settings->threads ? settings->threads : WAITING_THREADS;
    }
    wfs_loop loop = {.step = fill_chunk,
                     .context = &f,
                     .count = wfs_divide_up(left, f.chunk),
                     .threads = threads,
                     .numa = &settings->numa,
                     .scratch_size = sizeof(wfs_reading),
                     .clear_scratch = clear_reading,
                     .watch = is_stopped,
                     .period = WFS_PROGRESS_PERIOD};
    int result = wfs_loop_run(&loop, NULL, error);
    transfer->traffic.direct += f.direct_bytes;
    WFS_TRY(result);
    if (settings->verbose && left) {
        wfs_transfer_log(transfer, "host memory", f.filled - transfer->done, wfs_now() - began,
                         wfs_processors_find().count);
        wfs_waits_log(&waits, wfs_min(threads, loop.count));
    }
    /* The chunks that ran are the first so many. */
    transfer->done = f.filled;
    return transfer->done < transfer->layout.length ? wfs_fail_stopped(error) : 0;
}
