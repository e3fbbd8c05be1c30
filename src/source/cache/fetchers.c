#include "source/cache/fetchers.h"

#include <stddef.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "os/threads.h"
#include "source/cache/blocks.h"
#include "source/cache/storing.h"
#include "source/interrupt.h"

#define IDLE_SECONDS 5.0

_Atomic uint64_t wfs_fetched_bytes;
_Atomic uint64_t wfs_fetched_runs;

static unsigned thread_count;
static unsigned idle_count;
static unsigned connections_used;
static unsigned connection_limit;
static atomic_bool is_exiting;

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
    pthread_cond_broadcast(&run->grown);
}

static bool is_cancelled(void *context)
{
    const wfs_run *run = context;
    return run->is_cancelled || is_exiting;
}

static int request(wfs_run *run, wfs_error *error)
{
    WFS_BLOCKS_UNLOCKED;
    WFS_INTERRUPTIBLE(is_cancelled, run);
    wfs_fetched_runs++;
    run->range.on_progress = on_progress;
    return run->object->fetch(run->object->context, &run->range, error);
}

static void fetch(wfs_run *run)
{
    struct wfs_object *object = run->object;
    wfs_error error = object->replaced;
    object->requests++;
    double began = wfs_now();
    bool has_failed = error.code || request(run, &error) < 0;
    run->seconds = wfs_now() - began;
    object->requests--;
    pthread_cond_broadcast(&wfs_blocks.ended);
    /* Whoever has opened the object again since it was cancelled asks anew. */
    if (!has_failed || run->is_cancelled)
        return;
    run->failure = error;
    wfs_blocks_withdraw_announcements(object);
    if (error.code == ESTALE)
        object->replaced = error;
}

static void serve(wfs_run *run)
{
    unsigned connections = run->object->settings.connections;
    run->state = WFS_RUN_ACTIVE;
    run->object->fetchers++;
    connections_used++;
    /* There may be more, so each fetcher that finds work wakes the next. */
    wfs_fetchers_wake(connections, NULL);
    fetch(run);
    wfs_storing_add(run);
    connections_used--;
    while (wfs_storing_is_due()) {
        wfs_fetchers_wake(connections, NULL);
        wfs_storing_work();
    }
}

static void *run_fetcher(void *unused)
{
    WFS_LOCK(&wfs_blocks.lock);
    double idle_until = wfs_now() + IDLE_SECONDS;
    while (!is_exiting) {
        wfs_run *run =
            connections_used < connection_limit ? wfs_run_next(wfs_storing_most_runs()) : NULL;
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
    wfs_blocks_free_spares();
    pthread_cond_broadcast(&wfs_blocks.ended);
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
        pthread_cond_wait(&wfs_blocks.ended, &wfs_blocks.lock);
}

int wfs_fetchers_wake(unsigned connections, wfs_error *error)
{
    static bool finishes_at_exit;
    if (is_exiting)
        return wfs_fail(error, ECANCELED, "the process is ending");
    connection_limit = connections;
    if (connections_used >= connections)
        return 0;
    if (idle_count) {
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
    thread_count = idle_count = connections_used = 0;
}
