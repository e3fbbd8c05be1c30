/* Runs a transfer into host memory: threads read straight into the destination. */
#include "base/clock.h"
#include "base/size.h"
#include "layout/transfer.h"
#include "os/threads.h"

/* Large enough that system calls cost nothing, small enough that threads end together. */
#define CHUNK (16 * WFS_MIB)
/* Less than this is read sooner than another thread gets going. */
#define BYTES_PER_THREAD (64 * WFS_MIB)
/* Page faults and memory bandwidth give little more beyond this. */
#define DEFAULT_THREADS 8

typedef struct filling {
    wfs_transfer *transfer;
    wfs_io io;
    bool zeroed;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    uint64_t next;
    uint64_t filled;
    bool stop;
    wfs_error error;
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

static void fill_chunks(void *context)
{
    filling *f = context;
    WFS_AUTO(wfs_reading) reading = {.io = f->io, .zeroed = f->zeroed};
    WFS_LOCK(&f->lock);
    while (!f->stop && f->next < f->transfer->layout.length) {
        uint64_t start = f->next;
        uint64_t end = wfs_min(start + CHUNK, f->transfer->layout.length);
        wfs_error error;
        f->next = end;
        pthread_mutex_unlock(&f->lock);
        int result = fill_window(f->transfer, start, end, &reading, &error);
        pthread_mutex_lock(&f->lock);
        if (result < 0 && !f->error.code)
            f->error = error;
        f->stop |= result < 0;
        f->filled += end - start;
    }
    f->transfer->traffic.direct += reading.direct_bytes;
    pthread_cond_signal(&f->changed);
}

static void supervise(filling *f, const wfs_progress_hook *progress)
{
    uint64_t total = f->transfer->layout.length;
    WFS_LOCK(&f->lock);
    while (!f->stop && f->filled < total) {
        wfs_wait_until(&f->changed, &f->lock, wfs_now() + WFS_PROGRESS_PERIOD);
        uint64_t filled = f->filled;
        pthread_mutex_unlock(&f->lock);
        bool stop = filled < total && wfs_progress_stops(progress, filled, total);
        pthread_mutex_lock(&f->lock);
        f->stop |= stop;
    }
}

int wfs_transfer_fill(wfs_transfer *transfer, const wfs_settings *settings, bool zeroed,
                      const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_TRY(wfs_layout_hold(&transfer->layout, error));
    filling f = {.transfer = transfer,
                 .io = settings->io,
                 .zeroed = zeroed,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .next = transfer->done,
                 .filled = transfer->done};
    wfs_cond_init(&f.changed);

    uint64_t left = transfer->layout.length - transfer->done;
    int result = 0;
    if (left <= CHUNK) {
        fill_chunks(&f);
    } else {
        uint64_t threads = wfs_min(wfs_divide_up(left, BYTES_PER_THREAD),
                                   settings->threads ? settings->threads : DEFAULT_THREADS);
        WFS_AUTO(wfs_thread_group) group = {0};
        result = wfs_thread_group_start(&group, threads, &settings->numa, fill_chunks, &f, error);
        if (result == 0)
            supervise(&f, progress);
    }
    pthread_cond_destroy(&f.changed);
    WFS_TRY(result);
    if (f.error.code)
        return wfs_fail_with(error, &f.error);
    transfer->done = f.next;
    return transfer->done < transfer->layout.length ? wfs_fail_stopped(error) : 0;
}
