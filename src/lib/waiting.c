#include "lib/waiting.h"

#include "base/clock.h"
#include "base/size.h"
#include "source/cache/object.h"

static _Thread_local wfs_progress_hook thread_progress;

void wfs_when_waiting(wfs_progress progress, void *context)
{
    thread_progress = (wfs_progress_hook){progress, context};
}

static bool is_stopped(void *context)
{
    wfs_waiting *waiting = context;
    if (waiting->is_stopped || wfs_now() - waiting->called_at < WFS_PROGRESS_PERIOD)
        return waiting->is_stopped;
    waiting->called_at = wfs_now();
    /* The count is the whole process's. */
    uint64_t done = wfs_min(wfs_fetch_counts_now().bytes - waiting->fetched_before, waiting->total);
    waiting->is_stopped = wfs_progress_stops(&waiting->progress, done, waiting->total) ||
                          (waiting->outer.is_due && waiting->outer.is_due(waiting->outer.context));
    return waiting->is_stopped;
}

void wfs_waiting_begin(wfs_waiting *waiting, const wfs_progress_hook *progress)
{
    *waiting = (wfs_waiting){.progress = progress ? *progress : thread_progress,
                             .called_at = wfs_now(),
                             .fetched_before = wfs_fetch_counts_now().bytes};
    waiting->outer = wfs_interrupt_set((wfs_interrupt){is_stopped, waiting});
}

void wfs_waiting_clear(wfs_waiting *waiting)
{
    wfs_interrupt_restore(&waiting->outer);
}
