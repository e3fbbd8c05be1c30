#include "source/cache/object.h"

#include <assert.h>
#include <fcntl.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/fork.h"
#include "source/cache/blocks.h"
#include "source/cache/fetchers.h"
#include "source/cache/storing.h"
#include "source/interrupt.h"

/* Seconds between two looks at a block that another process is fetching. */
#define CLAIM_POLL 0.004
/* What S3's own clients ask for at a time. A shorter run spends more of its time on latency. */
#define LONGEST_RUN (8 * WFS_MIB)

static void start_afresh(void)
{
    wfs_fetchers_forget();
    wfs_storing_forget();
    wfs_blocks_start_afresh();
}

WFS_HOLD_ACROSS_FORK(&wfs_blocks.lock, start_afresh())

wfs_object *wfs_object_new(const wfs_object_origin *origin, const wfs_remote_settings *settings,
                           wfs_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, wfs_blocks_init);
    if (origin->size > WFS_MAX_OBJECT_SIZE)
        return wfs_fail_null(error, EFBIG, "%s: is larger than the limit of %s", origin->name,
                             WFS_SIZE(WFS_MAX_OBJECT_SIZE));
    wfs_object *object = malloc(sizeof(*object));
    if (!object)
        return wfs_fail_memory_null(error);
    *object = (wfs_object){.name = origin->name,
                           .identity = origin->identity,
                           .size = origin->size,
                           .longest_run = origin->longest_run ? origin->longest_run : LONGEST_RUN,
                           .fetch = origin->fetch,
                           .context = origin->context,
                           .settings = *settings,
                           .file = WFS_NO_BLOCK_FILE};
    WFS_LOCK(&wfs_blocks.lock);
    LIST_INSERT_HEAD(&wfs_blocks.objects, object, link);
    return object;
}

void wfs_object_free(wfs_object *object)
{
    WFS_LOCK(&wfs_blocks.lock);
    assert(!object->is_open);
    while (object->requests)
        pthread_cond_wait(&wfs_blocks.ended, &wfs_blocks.lock);
    object->is_abandoned = true;
    wfs_blocks_settle(object);
}

typedef enum reopening {
    STILL_HAS_FILE, /* a fetcher has kept it open */
    NEEDS_FILE,
} reopening;

static int mark_open(wfs_object *object, reopening *found, wfs_error *error)
{
    WFS_LOCK(&wfs_blocks.lock);
    assert(!object->is_open);
    size_t count = wfs_divide_up(object->size, WFS_BLOCK_SIZE);
    if (!object->blocks && !(object->blocks = calloc(count + 1, sizeof(*object->blocks))))
        return wfs_fail_memory(error);
    object->block_count = count;
    object->is_open = true;
    *found = object->fetchers ? STILL_HAS_FILE : NEEDS_FILE;
    return 0;
}

int wfs_object_open(wfs_object *object, wfs_error *error)
{
    reopening found;
    WFS_TRY(mark_open(object, &found, error));
    if (found == STILL_HAS_FILE || !object->settings.cache_limit || !object->size)
        return 0;
    wfs_block_file file = wfs_block_file_open(&object->identity, object->size);
    /* Its last fetcher may have been killed just before it did this. */
    if (file.writer >= 0)
        wfs_block_file_finish(&file);
    WFS_LOCK(&wfs_blocks.lock);
    wfs_block_file_close(&object->file);
    object->file = file;
    return 0;
}

void wfs_object_close(wfs_object *object)
{
    WFS_LOCK(&wfs_blocks.lock);
    wfs_blocks_withdraw_announcements(object);
    for (wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        if (run->object != object)
            continue;
        run->unread = 0;
        run->is_cancelled = true;
        if (run->state == WFS_RUN_QUEUED)
            wfs_run_drop(run, 0);
    }
    object->is_open = false;
    wfs_blocks_settle(object);
    pthread_cond_signal(&wfs_blocks.work);
}

void wfs_object_announce(wfs_object *object, uint64_t offset, uint64_t length)
{
    if (!length || !wfs_within(offset, length, object->size))
        return;
    WFS_LOCK(&wfs_blocks.lock);
    if (object->replaced.code)
        return;
    wfs_blocks_announce(object, offset / WFS_BLOCK_SIZE,
                        wfs_divide_up(offset + length, WFS_BLOCK_SIZE));
    wfs_fetchers_wake(object->settings.connections, NULL);
}

/* A read in progress. The lock is held for each function that takes one, and released to copy. */
struct reading {
    wfs_object *object;
    uint64_t offset;
    uint64_t end;
    char *to;           /* NULL if the bytes are only to be fetched */
    double taken_since; /* when it began to wait for another process, or 0 */
};

static size_t first_block(const struct reading *reading)
{
    return reading->offset / WFS_BLOCK_SIZE;
}

static size_t end_block(const struct reading *reading)
{
    return wfs_divide_up(reading->end, WFS_BLOCK_SIZE);
}

static uint64_t length_before(const struct reading *reading, size_t block)
{
    return wfs_min(reading->end, block * WFS_BLOCK_SIZE) - reading->offset;
}

static void advance(struct reading *reading, uint64_t length)
{
    reading->offset += length;
    reading->taken_since = 0;
    if (reading->to)
        reading->to += length;
}

static int check_interrupt(const struct reading *reading, wfs_error *error)
{
    pthread_mutex_unlock(&wfs_blocks.lock);
    bool is_interrupted = wfs_is_interrupted();
    pthread_mutex_lock(&wfs_blocks.lock);
    return is_interrupted ? wfs_fail_interrupted(error, reading->object->name) : 0;
}

static void copy_from_file(struct reading *reading)
{
    wfs_object *object = reading->object;
    size_t end = first_block(reading);
    while (end < end_block(reading) && object->blocks[end].state >= WFS_BLOCK_WRITTEN)
        end++;
    uint64_t length = length_before(reading, end);
    pthread_mutex_unlock(&wfs_blocks.lock);
    bool is_read =
        !reading->to || wfs_block_file_read(&object->file, reading->offset, reading->to, length);
    pthread_mutex_lock(&wfs_blocks.lock);
    if (!is_read)
        object->file_has_failed = true;
    if (!object->file_has_failed)
        advance(reading, length);
}

static void copy_arrived(struct reading *reading, wfs_run *run)
{
    size_t end = wfs_min(end_block(reading), run->first + run->arrived);
    uint64_t length = length_before(reading, end);
    bool was_unread = run->unread;
    for (size_t block = first_block(reading); run->unread && block < end; block++) {
        run->unread -= reading->object->blocks[block].is_unread;
        reading->object->blocks[block].is_unread = false;
    }
    if (was_unread && !run->unread && run->state != WFS_RUN_ACTIVE)
        wfs_fetchers_wake(reading->object->settings.connections, NULL);
    pthread_mutex_unlock(&wfs_blocks.lock);
    if (reading->to)
        memcpy(reading->to, run->range.to + (reading->offset - run->range.offset), length);
    pthread_mutex_lock(&wfs_blocks.lock);
    advance(reading, length);
}

/* A run that was dropped without a failure has left its block missing, for the caller to ask for.
 */
static int wait_and_copy(struct reading *reading, wfs_run *run, wfs_error *error)
{
    while (first_block(reading) >= run->first + run->arrived) {
        if (run->state == WFS_RUN_DROPPED)
            return run->failure.code ? wfs_fail_with(error, &run->failure) : 0;
        if (run->state == WFS_RUN_QUEUED)
            WFS_TRY(wfs_fetchers_wake(reading->object->settings.connections, error));
        wfs_wait_until(&run->grown, &wfs_blocks.lock, wfs_now() + WFS_INTERRUPT_PERIOD);
        WFS_TRY(check_interrupt(reading, error));
    }
    copy_arrived(reading, run);
    return 0;
}

static int copy_from_run(struct reading *reading, wfs_error *error)
{
    wfs_run *run = wfs_run_find(reading->object, first_block(reading));
    run->readers++;
    int result = wait_and_copy(reading, run, error);
    wfs_run_leave(run);
    return result;
}

/* A process that is killed loses its claims, but one that is stopped keeps them. */
static int wait_for_other_process(struct reading *reading, wfs_error *error)
{
    if (!reading->taken_since)
        reading->taken_since = wfs_now();
    if (wfs_now() - reading->taken_since > reading->object->settings.timeout / 2)
        reading->object->ignores_claims = true;
    pthread_mutex_unlock(&wfs_blocks.lock);
    wfs_sleep(CLAIM_POLL);
    pthread_mutex_lock(&wfs_blocks.lock);
    return check_interrupt(reading, error);
}

static int ask_for_missing(struct reading *reading, wfs_error *error)
{
    wfs_object *object = reading->object;
    wfs_claim claim;
    if (wfs_run_queue(object, first_block(reading), end_block(reading), &claim) < 0)
        return wfs_fail_memory(error);
    if (claim == WFS_CLAIM_TAKEN)
        return wait_for_other_process(reading, error);
    return 0;
}

static int read_some(struct reading *reading, wfs_error *error)
{
    wfs_object *object = reading->object;
    wfs_block *block = &object->blocks[first_block(reading)];
    if (object->file_has_failed && block->state == WFS_BLOCK_STORED)
        block->state = WFS_BLOCK_MISSING;
    if (block->state == WFS_BLOCK_MISSING)
        return ask_for_missing(reading, error);
    if (block->state == WFS_BLOCK_IN_RUN)
        return copy_from_run(reading, error);
    /* The flush that is under way or due gives up the block's claim. */
    if (object->file_has_failed)
        return wait_for_other_process(reading, error);
    copy_from_file(reading);
    return 0;
}

int wfs_object_read(wfs_object *object, uint64_t offset, void *to, size_t length, wfs_error *error)
{
    assert(wfs_within(offset, length, object->size));
    /* A long read is spread over several connections. */
    if (length > object->longest_run)
        wfs_object_announce(object, offset, length);
    struct reading reading = {.object = object, .offset = offset, .end = offset + length, .to = to};
    WFS_LOCK(&wfs_blocks.lock);
    assert(object->is_open);
    while (reading.offset < reading.end)
        WFS_TRY(read_some(&reading, error));
    return 0;
}

int wfs_object_find_whole(wfs_object *object)
{
    WFS_LOCK(&wfs_blocks.lock);
    return object->file.is_whole ? fcntl(object->file.reader, F_DUPFD_CLOEXEC, 0) : -1;
}

static int fetch_and_store(wfs_object *object, wfs_error *error)
{
    struct reading reading = {.object = object, .end = object->size};
    WFS_LOCK(&wfs_blocks.lock);
    object->must_be_whole = true;
    while (reading.offset < reading.end || object->fetchers) {
        if (object->lacks_room || object->file_has_failed)
            return -ENOTSUP;
        if (reading.offset < reading.end) {
            WFS_TRY(read_some(&reading, error));
            continue;
        }
        wfs_wait_until(&wfs_blocks.ended, &wfs_blocks.lock, wfs_now() + CLAIM_POLL);
        WFS_TRY(check_interrupt(&reading, error));
    }
    return 0;
}

int wfs_object_fetch_whole(wfs_object *object, wfs_error *error)
{
    int whole = wfs_object_find_whole(object);
    if (whole >= 0)
        return whole;
    if (object->file.writer < 0)
        return -ENOTSUP;
    wfs_object_announce(object, 0, object->size);
    WFS_TRY(fetch_and_store(object, error));
    wfs_block_file_finish(&object->file);
    wfs_block_file file = wfs_block_file_open(&object->identity, object->size);
    int fd = file.is_whole ? wfs_steal_fd(&file.reader) : -ENOTSUP;
    wfs_block_file_close(&file);
    return fd;
}

wfs_fetch_counts wfs_fetch_counts_now(void)
{
    return (wfs_fetch_counts){.bytes = wfs_fetched_bytes, .runs = wfs_fetched_runs};
}
