#include "source/cache/fetchers.h"

#include <stddef.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "os/threads.h"
#include "source/cache/blocks.h"
#include "source/interrupt.h"

#define IDLE_SECONDS 5.0

_Atomic uint64_t wfs_fetched_bytes;
_Atomic uint64_t wfs_fetched_runs;

static unsigned thread_count;
static unsigned idle_count;
static atomic_bool is_exiting;

/* Releases the lock until the end of the scope. */
static void lock_again(const int *unused)
{
    pthread_mutex_lock(&wfs_blocks.lock);
}
#define UNLOCKED                                                                                   \
    __attribute__((cleanup(lock_again), unused)) int unlocked_ =                                   \
        pthread_mutex_unlock(&wfs_blocks.lock)

static void on_progress(wfs_http_range *range)
{
    wfs_run *run = (wfs_run *)((char *)range - offsetof(wfs_run, range));
    size_t arrived = range->filled == range->length ? run->count : range->filled / WFS_BLOCK_SIZE;
    if (arrived == run->arrived)
        return;
    wfs_fetched_bytes +=
        wfs_min(arrived * WFS_BLOCK_SIZE, range->length) - run->arrived * WFS_BLOCK_SIZE;
    WFS_LOCK(&wfs_blocks.lock);
    run->arrived = arrived;
    if (run->readers)
        pthread_cond_broadcast(&wfs_blocks.arrived);
}

static bool is_cancelled(void *context)
{
    const wfs_run *run = context;
    return run->is_cancelled || is_exiting;
}

static int request(wfs_run *run, wfs_error *error)
{
    UNLOCKED;
    WFS_INTERRUPTIBLE(is_cancelled, run);
    wfs_fetched_runs++;
    run->range.on_progress = on_progress;
    return run->object->fetch(run->object->context, &run->range, error);
}

static bool write_arrived(const wfs_run *run)
{
    UNLOCKED;
    const struct wfs_object *object = run->object;
    uint64_t length = wfs_min(run->arrived * WFS_BLOCK_SIZE, run->range.length);
    return wfs_cache_reserve(object->settings.cache_limit, length) &&
           wfs_block_file_write(&object->file, run->first, run->range.to, length);
}

static bool flush_file(const struct wfs_object *object)
{
    UNLOCKED;
    return wfs_block_file_flush(&object->file);
}

static void record_block(const struct wfs_object *object, size_t block)
{
    UNLOCKED;
    wfs_block_file_record(&object->file, block);
}

static void finish_file(const struct wfs_object *object)
{
    UNLOCKED;
    wfs_block_file_finish(&object->file);
}

/* The kernel reports a failed write once, and perhaps to the flush before its own. So after one
 * failure nothing more is recorded. */
static void flush_written(struct wfs_object *object)
{
    for (size_t i = 0; i < object->block_count; i++)
        if (object->blocks[i].state == WFS_BLOCK_WRITTEN)
            object->blocks[i].state = WFS_BLOCK_FLUSHING;
    if (!flush_file(object))
        object->file_has_failed = true;
    for (size_t i = 0; i < object->block_count; i++) {
        if (object->blocks[i].state != WFS_BLOCK_FLUSHING)
            continue;
        if (object->file_has_failed)
            wfs_block_file_unclaim(&object->file, i, 1);
        else
            record_block(object, i);
        object->blocks[i].state = WFS_BLOCK_STORED;
    }
    finish_file(object);
}

/* One fetcher flushes for all, so the others go back to the network. */
static void flush(struct wfs_object *object)
{
    if (object->is_flushing)
        return;
    object->is_flushing = true;
    while (object->has_unflushed) {
        object->has_unflushed = false;
        flush_written(object);
    }
    object->is_flushing = false;
}

static void fetch(wfs_run *run)
{
    struct wfs_object *object = run->object;
    wfs_error error = object->replaced;
    object->requests++;
    bool has_failed = error.code || request(run, &error) < 0;
    object->requests--;
    pthread_cond_broadcast(&wfs_blocks.arrived);
    /* Whoever has opened the object again since it was cancelled asks anew. */
    if (!has_failed || run->is_cancelled)
        return;
    run->failure = error;
    wfs_blocks_withdraw_announcements(object);
    if (error.code == ESTALE)
        object->replaced = error;
}

static void store(wfs_run *run)
{
    struct wfs_object *object = run->object;
    if (run->is_claimed && run->arrived && !object->file_has_failed && write_arrived(run)) {
        object->has_unflushed = true;
        wfs_run_drop(run, run->arrived);
    } else if (run->arrived < run->count) {
        wfs_run_drop(run, 0);
    } else {
        if (run->is_claimed)
            wfs_block_file_unclaim(&object->file, run->first, run->count);
        run->is_claimed = false;
        run->state = WFS_RUN_KEPT;
        object->lacks_room = true;
    }
    pthread_cond_broadcast(&wfs_blocks.arrived);
}

static void serve(wfs_run *run)
{
    struct wfs_object *object = run->object;
    run->state = WFS_RUN_ACTIVE;
    object->fetchers++;
    /* There may be more, so each fetcher that finds work wakes the next. */
    wfs_fetchers_wake(object->settings.connections, NULL);
    fetch(run);
    store(run);
    flush(object);
    object->fetchers--;
    wfs_blocks_settle(object);
}

static void *run_fetcher(void *unused)
{
    WFS_LOCK(&wfs_blocks.lock);
    double idle_until = wfs_now() + IDLE_SECONDS;
    while (!is_exiting) {
        wfs_run *run = wfs_run_next();
        if (run) {
            idle_count--;
            serve(run);
            idle_count++;
            idle_until = wfs_now() + IDLE_SECONDS;
        } else if (wfs_now() < idle_until) {
            wfs_wait_until(&wfs_blocks.work, &wfs_blocks.lock, idle_until);
        } else {
            break;
        }
    }
    idle_count--;
    thread_count--;
    pthread_cond_broadcast(&wfs_blocks.arrived);
    return NULL;
}

/* What has arrived is stored, so that the next start need not fetch it. And no request may still be
 * running when the TLS library's own exit handler, which was registered before, takes it apart. */
static void finish_at_exit(void)
{
    WFS_LOCK(&wfs_blocks.lock);
    is_exiting = true;
    pthread_cond_broadcast(&wfs_blocks.work);
    while (thread_count)
        pthread_cond_wait(&wfs_blocks.arrived, &wfs_blocks.lock);
}

int wfs_fetchers_wake(unsigned connections, wfs_error *error)
{
    static bool finishes_at_exit;
    if (is_exiting)
        return wfs_fail(error, ECANCELED, "the process is ending");
    if (idle_count || thread_count >= connections) {
        pthread_cond_signal(&wfs_blocks.work);
        return 0;
    }
    if (!finishes_at_exit)
        finishes_at_exit = atexit(finish_at_exit) == 0;
    int result = wfs_thread_start(NULL, run_fetcher, NULL, error);
    if (result < 0)
        return thread_count ? 0 : result;
    thread_count++;
    idle_count++;
    return 0;
}

void wfs_fetchers_forget(void)
{
    thread_count = idle_count = 0;
}
