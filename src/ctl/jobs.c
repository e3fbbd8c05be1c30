#include "ctl/jobs.h"

#include "base/size.h"
#include "os/parallel.h"
#include "os/threads.h"

/* Bounds the memory of their scratch. More would only wait for the disk. */
#define MAX_THREADS 64
/* Seconds. */
#define DRAW_PERIOD 0.05

void wfs_jobs_clear(wfs_jobs *jobs)
{
    wfs_bar_clear(&jobs->bar);
}

static int run_job(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    wfs_jobs *jobs = context;
    uint64_t done = 0;
    int result = jobs->run(jobs->context, number, scratch, &done, error);
    jobs->done += done;
    return result;
}

static bool draw_bar(void *context)
{
    wfs_jobs *jobs = context;
    wfs_bar_draw(&jobs->bar, jobs->done, jobs->total);
    return false;
}

int wfs_jobs_run(wfs_jobs *jobs, uint64_t count, wfs_error *error)
{
    wfs_loop loop = {.step = run_job,
                     .context = jobs,
                     .count = count,
                     .threads = wfs_min(wfs_processors_find().count, MAX_THREADS),
                     .scratch_size = jobs->scratch_size,
                     .clear_scratch = jobs->clear_scratch,
                     .watch = draw_bar,
                     .period = DRAW_PERIOD};
    draw_bar(jobs);
    return wfs_loop_run(&loop, NULL, error);
}
