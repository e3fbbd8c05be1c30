#include "source/cache/storing.h"

#include <math.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "os/threads.h"

/* With what is read ahead, this keeps a load's buffers within 400 MiB. */
#define LONGEST_LINE (128 * WFS_MIB)
/* The bytes in line from which the writer gets help, and the most that its helpers may have. The
 * rest is left to the writer, which alone notices a disk that is behind. */
#define LONG_LINE (32 * WFS_MIB)
#define MOST_HELPED (LONGEST_LINE / 2)
/* Seconds for which the disk may hold up a line. Less would take a journal's commit for a slow
 * disk. */
#define DISK_PATIENCE 2.0
/* Seconds for which a write may wait for the others beside it, and not for the disk. */
#define LOCK_WAIT 0.03
#define ROOM_POLL 0.1
/* A flush slows the writes beside it. So it waits while they go on at this many bytes a second,
 * which it looks at so often, and for so many seconds at most. */
#define FAST_WRITING 1e9
#define WRITING_POLL 0.05
#define MAX_FLUSH_DELAY 4.0

static struct storing {
    uint64_t line;   /* bytes */
    uint64_t helped; /* those of them that helpers are writing */
    size_t helpers;
    size_t processors;  /* 0 until a helper is first wanted */
    double write_began; /* 0 if no thread is the writer */
    double disk_waited; /* by the writer, since the line was last empty */
    uint64_t written;   /* bytes, since this time: */
    double counted_at;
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
    double writing = storing.write_began ? wfs_now() - storing.write_began : 0;
    return storing.disk_waited + writing > DISK_PATIENCE;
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

/* A write that never slept has waited only for a processor, which does not count in *WAITED. */
static bool write_arrived(const wfs_run *run, bool is_beside, double *waited)
{
    WFS_BLOCKS_UNLOCKED;
    const struct wfs_object *object = run->object;
    uint64_t length = wfs_min(run->arrived * WFS_BLOCK_SIZE, run->range.length);
    if (!wfs_cache_reserve(object->settings.cache_limit, length))
        return false;
    long sleeps = count_sleeps();
    double idle = wfs_now() - wfs_clock(CLOCK_THREAD_CPUTIME_ID);
    bool is_written = (is_beside ? wfs_block_file_write_beside : wfs_block_file_write)(
        &object->file, run->first, run->range.to, length);
    if (count_sleeps() > sleeps)
        *waited = wfs_now() - wfs_clock(CLOCK_THREAD_CPUTIME_ID) - idle;
    return is_written;
}

static void write_run(wfs_run *run)
{
    struct wfs_object *object = run->object;
    bool is_helper = storing.write_began != 0;
    run->state = WFS_RUN_WRITING;
    if (is_helper) {
        storing.helpers++;
        storing.helped += run->range.length;
    } else {
        storing.write_began = wfs_now();
    }
    /* A plain write would keep the helpers out of the file. */
    bool is_beside = storing.helpers && object->file.takes_many_writers;
    double waited = 0;
    bool is_written = !object->file_has_failed && write_arrived(run, is_beside, &waited);
    if (is_helper || (is_beside && waited < LOCK_WAIT))
        waited = 0;
    if (is_helper) {
        storing.helpers--;
        storing.helped -= run->range.length;
    } else {
        storing.write_began = 0;
    }
    storing.line -= run->range.length;
    storing.disk_waited = storing.line ? storing.disk_waited + waited : 0;
    if (!is_written) {
        leave_uncached(run);
        return;
    }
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
    double deadline = wfs_now() + MAX_FLUSH_DELAY;
    while (has_written_fast() && !are_whole_files_needed() && wfs_now() < deadline) {
        WFS_BLOCKS_UNLOCKED;
        wfs_sleep(WRITING_POLL);
    }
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

static bool needs_helper(const wfs_run *run)
{
    if (storing.line < LONG_LINE || storing.helped + run->range.length > MOST_HELPED ||
        !run->object->file.takes_many_writers)
        return false;
    if (!storing.processors)
        storing.processors = wfs_processors_find().count;
    /* Half of them are left to the network and the readers. */
    return 1 + storing.helpers < storing.processors / 2;
}

static wfs_run *next_to_write(void)
{
    wfs_run *run = storing.line ? TAILQ_FIRST(&wfs_blocks.runs) : NULL;
    while (run && run->state != WFS_RUN_FETCHED)
        run = TAILQ_NEXT(run, link);
    return run && (!storing.write_began || needs_helper(run)) ? run : NULL;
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
