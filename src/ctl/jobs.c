#include "ctl/jobs.h"

#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

/* Bounds the memory of their scratch. More would only wait for the disk. */
#define MAX_THREADS 64
/* Seconds. */
#define DRAW_PERIOD 0.05

void wfs_jobs_clear(wfs_jobs *jobs)
{
    wfs_bar_clear(&jobs->bar);
}

static void work(void *context)
{
    wfs_jobs *jobs = context;
    wfs_error error;
    WFS_AUTOFREE void *scratch = calloc(1, jobs->scratch_size + 1);
    int result = scratch ? 0 : wfs_fail_memory(&error);
    double drawn_at = 0;
    for (uint64_t number;
         result == 0 && !jobs->has_failed && (number = jobs->next++) < jobs->count;) {
        uint64_t done = 0;
        result = jobs->run(jobs->context, number, scratch, &done, &error);
        jobs->done += done;
        if (pthread_equal(pthread_self(), jobs->caller) && wfs_now() - drawn_at > DRAW_PERIOD) {
            wfs_bar_draw(&jobs->bar, jobs->done, jobs->total);
            drawn_at = wfs_now();
        }
    }
    if (result < 0 && !atomic_exchange(&jobs->has_failed, true))
        jobs->failure = error;
    if (scratch && jobs->clear_scratch)
        jobs->clear_scratch(scratch);
}

int wfs_jobs_run(wfs_jobs *jobs, uint64_t count, wfs_error *error)
{
    wfs_thread_group group = {0};
    wfs_numa unplaced = {0};
    jobs->count = count;
    jobs->next = 0;
    jobs->caller = pthread_self();
    wfs_bar_draw(&jobs->bar, jobs->done, jobs->total);
    size_t threads = wfs_min(wfs_min(wfs_processors_find().count, MAX_THREADS), count);
    wfs_thread_group_start(&group, wfs_sub_sat(threads, 1), &unplaced, work, jobs, NULL);
    work(jobs);
    wfs_thread_group_clear(&group);
    return jobs->has_failed ? wfs_fail_with(error, &jobs->failure) : 0;
}
