#include "source/cache/storing.h"

#include <limits.h>
#include <math.h>
#include <sys/resource.h>

#include "base/clock.h"

/* With what is read ahead, this keeps a load's buffers within 400 MiB. */
#define LONGEST_LINE (128 * WFS_MIB)
/* Seconds for which the disk may hold up a line. Less would take a journal's commit for a slow
 * disk. */
#define DISK_PATIENCE 2.0
#define ROOM_POLL 0.1
/* The weight of the latest run in the averages. */
#define LATEST 0.125
/* The share of its time for which a writer is given work, since runs come in bursts. */
#define WRITERS_LOAD 0.5
/* The run that a writer has, and the one that it will take next. */
#define RUNS_AT_WRITER 2
/* A flush slows the writes beside it. So it waits while they go on at this many bytes a second,
 * which it looks at so often, and for so many seconds at most. */
#define FAST_WRITING 1e9
#define WRITING_POLL 0.05
#define MAX_FLUSH_DELAY 4.0

static struct storing {
    uint64_t line; /* bytes */
    unsigned writers;
    double disk_waited; /* by each writer, since the line was last empty */
    /* Seconds for a run, on average. The writing is the processor's time alone. */
    double fetching;
    double writing;
    uint64_t written; /* bytes, since this time: */
    double counted_at;
    double flush_by; /* 0 unless writing has been fast since the last lull */
    bool is_flushing;
} storing;

void wfs_storing_forget(void)
{
    storing = (struct storing){0};
}

static void end_work(struct wfs_object *object)
{
    object->fetchers--;
    wfs_blocks_settle(object);
    pthread_cond_broadcast(&wfs_blocks.ended);
}

static void leave_uncached(wfs_run *run)
{
    struct wfs_object *object = run->object;
    storing.fetching = storing.writing = 0;
    /* Or it would hold up the runs that are needed before it. */
    if (run->is_early)
        run->unread = 0;
    if (run->arrived < run->count) {
        wfs_run_drop(run, 0);
    } else {
        if (run->is_claimed)
            wfs_block_file_unclaim(&object->file, run->first, run->count);
        run->is_claimed = false;
        run->state = WFS_RUN_KEPT;
        object->lacks_room = true;
    }
    end_work(object);
}

static bool is_disk_behind(void)
{
    double longest = 0;
    for (const wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs); run; run = TAILQ_NEXT(run, link))
        if (run->state == WFS_RUN_FETCHED && run->object->write_began)
            longest = fmax(longest, wfs_now() - run->object->write_began);
    return storing.disk_waited + longest > DISK_PATIENCE;
}

/* A writer takes a run each `writing` seconds, and each is `fetching` seconds on its way. */
unsigned wfs_storing_most_runs(void)
{
    if (storing.writing <= 0)
        return UINT_MAX;
    double most = WRITERS_LOAD * storing.fetching / storing.writing + RUNS_AT_WRITER;
    return (unsigned)fmin(most, UINT_MAX);
}

/* Whoever needs one whole file has announced the next ones too, which must not get holes either. */
static bool are_whole_files_needed(void)
{
    for (struct wfs_object *at = LIST_FIRST(&wfs_blocks.objects); at; at = LIST_NEXT(at, link))
        if (at->must_be_whole)
            return true;
    return false;
}

static bool wait_for_room(void)
{
    while (storing.line >= LONGEST_LINE) {
        if (is_disk_behind() && !are_whole_files_needed())
            return false;
        wfs_wait_until(&wfs_blocks.ended, &wfs_blocks.lock, wfs_now() + ROOM_POLL);
    }
    return true;
}

void wfs_storing_add(wfs_run *run)
{
    if (!run->is_claimed || !run->arrived || !wait_for_room()) {
        leave_uncached(run);
        return;
    }
    run->state = WFS_RUN_FETCHED;
    storing.line += run->range.length;
}

static long count_sleeps(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

typedef struct write_times {
    double working;
    double waiting; /* 0 if it never slept, and so has waited only for a processor */
} write_times;

static bool write_arrived(const wfs_run *run, write_times *times)
{
    WFS_BLOCKS_UNLOCKED;
    const struct wfs_object *object = run->object;
    uint64_t length = wfs_min(run->arrived * WFS_BLOCK_SIZE, run->range.length);
    if (!wfs_cache_reserve(object->settings.cache_limit, length))
        return false;
    long sleeps = count_sleeps();
    double began = wfs_now();
    double worked = wfs_clock(CLOCK_THREAD_CPUTIME_ID);
    bool is_written = wfs_block_file_write(&object->file, run->first, run->range.to, length);
    times->working = wfs_clock(CLOCK_THREAD_CPUTIME_ID) - worked;
    if (count_sleeps() > sleeps)
        times->waiting = wfs_now() - began - times->working;
    return is_written;
}

static void write_run(wfs_run *run)
{
    struct wfs_object *object = run->object;
    object->write_began = wfs_now();
    storing.writers++;
    write_times times = {0};
    bool is_written = !object->file_has_failed && write_arrived(run, &times);
    storing.line -= run->range.length;
    storing.disk_waited = storing.line ? storing.disk_waited + times.waiting / storing.writers : 0;
    storing.writers--;
    object->write_began = 0;
    if (!is_written) {
        leave_uncached(run);
        return;
    }
    storing.fetching += LATEST * (run->seconds - storing.fetching);
    storing.writing += LATEST * (times.working - storing.writing);
    storing.written += run->range.length;
    wfs_run_drop(run, run->arrived);
    /* The first run that awaits a flush passes its count on to that. */
    if (object->has_unflushed)
        object->fetchers--;
    object->has_unflushed = true;
    pthread_cond_broadcast(&wfs_blocks.ended);
}

static bool flush_file(const struct wfs_object *object)
{
    WFS_BLOCKS_UNLOCKED;
    return wfs_block_file_flush(&object->file);
}

static void record_blocks(const struct wfs_object *object, size_t first, size_t count)
{
    WFS_BLOCKS_UNLOCKED;
    wfs_block_file_record(&object->file, first, count);
}

static void finish_file(const struct wfs_object *object)
{
    WFS_BLOCKS_UNLOCKED;
    wfs_block_file_finish(&object->file);
}

/* Since the last call. */
static bool has_written_fast(void)
{
    double seconds = fmax(wfs_now() - storing.counted_at, WRITING_POLL);
    bool is_fast = (double)storing.written >= FAST_WRITING * seconds;
    storing.counted_at = wfs_now();
    storing.written = 0;
    return is_fast;
}

/* Whoever needs a whole file waits for its flush too, which then had better begin. */
static void await_lull(void)
{
    if (!storing.flush_by)
        storing.flush_by = wfs_now() + MAX_FLUSH_DELAY;
    while (has_written_fast()) {
        if (are_whole_files_needed() || wfs_now() > storing.flush_by)
            return;
        WFS_BLOCKS_UNLOCKED;
        wfs_sleep(WRITING_POLL);
    }
    storing.flush_by = 0;
}

/* The kernel reports a failed write once, and perhaps to the flush before its own. So after one
 * failure nothing more is recorded. */
static void flush_written(struct wfs_object *object)
{
    wfs_block *blocks = object->blocks;
    storing.is_flushing = true;
    await_lull();
    object->has_unflushed = false;
    for (size_t i = 0; i < object->block_count; i++)
        if (blocks[i].state == WFS_BLOCK_WRITTEN)
            blocks[i].state = WFS_BLOCK_FLUSHING;
    if (!flush_file(object))
        object->file_has_failed = true;
    for (size_t first = 0, end = 0; first < object->block_count; first = ++end) {
        while (end < object->block_count && blocks[end].state == WFS_BLOCK_FLUSHING)
            end++;
        if (end > first && !object->file_has_failed)
            record_blocks(object, first, end - first);
        wfs_block_file_unclaim(&object->file, first, end - first);
        for (size_t i = first; i < end; i++)
            blocks[i].state = WFS_BLOCK_STORED;
    }
    finish_file(object);
    storing.is_flushing = false;
    /* Other files come first, or one that keeps growing would keep their claims waiting. */
    LIST_REMOVE(object, link);
    LIST_INSERT_HEAD(&wfs_blocks.objects, object, link);
    end_work(object);
}

static wfs_run *next_to_write(void)
{
    wfs_run *run = storing.line ? TAILQ_FIRST(&wfs_blocks.runs) : NULL;
    while (run && (run->state != WFS_RUN_FETCHED || run->object->write_began))
        run = TAILQ_NEXT(run, link);
    return run;
}

static struct wfs_object *next_to_flush(void)
{
    struct wfs_object *last = NULL;
    for (struct wfs_object *at = LIST_FIRST(&wfs_blocks.objects); at; at = LIST_NEXT(at, link))
        if (at->has_unflushed)
            last = at;
    return storing.is_flushing ? NULL : last;
}

bool wfs_storing_is_due(void)
{
    return next_to_write() || next_to_flush();
}

void wfs_storing_work(void)
{
    wfs_run *run = next_to_write();
    if (run)
        write_run(run);
    else
        flush_written(next_to_flush());
}
