#include "source/cache/blocks.h"

#include <assert.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "os/pages.h"

/* Announced runs start only while less than this is on its way or unread. */
#define READ_AHEAD_MEMORY (256 * WFS_MIB)
/* The rest holds runs that have been touched, whose readers may come back for their last bytes. */
#define MOST_MEMORY (320 * WFS_MIB)

struct wfs_announcement {
    TAILQ_ENTRY(wfs_announcement) link;
    struct wfs_object *object;
    size_t next;
    size_t end;
};

struct wfs_blocks wfs_blocks = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Buffers of one size, kept for the next runs: fresh pages cost more than filling them does. */
static struct {
    void *buffers[64];
    size_t count;
    uint64_t size;
} spares;

void wfs_blocks_free_spares(void)
{
    while (spares.count)
        wfs_pages_free(spares.buffers[--spares.count], spares.size);
}

/* A buffer is mapped, since malloc would keep what each thread frees, beyond the bound. */
static char *take_buffer(uint64_t length)
{
    if (spares.count && spares.size == wfs_copy_size(length))
        return spares.buffers[--spares.count];
    while (spares.count && wfs_blocks.memory + length + spares.count * spares.size > MOST_MEMORY)
        wfs_pages_free(spares.buffers[--spares.count], spares.size);
    return wfs_pages_new(length);
}

/* The longest runs are the commonest, so theirs are the buffers to keep. */
static void give_back_buffer(char *buffer, uint64_t length)
{
    uint64_t size = wfs_copy_size(length);
    if (size > spares.size)
        wfs_blocks_free_spares();
    if (!spares.count)
        spares.size = size;
    if (size == spares.size && spares.count < WFS_COUNT(spares.buffers))
        spares.buffers[spares.count++] = buffer;
    else
        wfs_pages_free(buffer, length);
}

void wfs_blocks_init(void)
{
    wfs_cond_init(&wfs_blocks.ended);
    wfs_cond_init(&wfs_blocks.work);
    TAILQ_INIT(&wfs_blocks.runs);
    TAILQ_INIT(&wfs_blocks.announcements);
}

static void forget_blocks_in_file(struct wfs_object *object)
{
    for (size_t i = 0; i < object->block_count; i++)
        if (object->blocks[i].state != WFS_BLOCK_IN_RUN)
            object->blocks[i].state = WFS_BLOCK_MISSING;
}

/* The writer is closed first: its claims are the parent's, and unclaiming would release them. */
void wfs_blocks_start_afresh(void)
{
    for (struct wfs_object *at = LIST_FIRST(&wfs_blocks.objects); at; at = LIST_NEXT(at, link)) {
        wfs_cleanup_close(&at->file.writer);
        at->file.writer = -1;
        at->fetchers = at->requests = 0;
        at->write_began = 0;
        at->has_unflushed = false;
        forget_blocks_in_file(at);
        wfs_blocks_withdraw_announcements(at);
    }
    for (wfs_run *run; (run = TAILQ_FIRST(&wfs_blocks.runs));) {
        run->readers = 0;
        wfs_cond_init(&run->grown);
        run->is_claimed = false;
        wfs_run_drop(run, 0);
    }
    wfs_blocks_free_spares();
    wfs_blocks.memory = 0;
    wfs_blocks_init();
}

static void free_if_unused(wfs_run *run)
{
    if (run->state != WFS_RUN_DROPPED || run->readers)
        return;
    give_back_buffer(run->range.to, run->range.length);
    pthread_cond_destroy(&run->grown);
    wfs_blocks.memory -= run->range.length;
    free(run);
}

void wfs_run_drop(wfs_run *run, size_t written)
{
    assert(run->state != WFS_RUN_DROPPED && (run->is_claimed || !written));
    struct wfs_object *object = run->object;
    for (size_t i = 0; i < run->count; i++)
        object->blocks[run->first + i].state = i < written ? WFS_BLOCK_WRITTEN : WFS_BLOCK_MISSING;
    if (run->is_claimed)
        wfs_block_file_unclaim(&object->file, run->first + written, run->count - written);
    TAILQ_REMOVE(&wfs_blocks.runs, run, link);
    run->state = WFS_RUN_DROPPED;
    run->unread = 0;
    pthread_cond_broadcast(&run->grown);
    free_if_unused(run);
}

void wfs_run_leave(wfs_run *run)
{
    assert(run->readers > 0);
    run->readers--;
    if (run->state != WFS_RUN_DROPPED) {
        TAILQ_REMOVE(&wfs_blocks.runs, run, link);
        TAILQ_INSERT_TAIL(&wfs_blocks.runs, run, link);
    }
    free_if_unused(run);
}

static void drop_kept_runs(uint64_t needed, bool even_unread)
{
    wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs);
    while (run && wfs_blocks.memory + needed > MOST_MEMORY) {
        wfs_run *next = TAILQ_NEXT(run, link);
        if (run->state == WFS_RUN_KEPT && !run->readers && (even_unread || !run->unread))
            wfs_run_drop(run, 0);
        run = next;
    }
}

static wfs_claim claim_block(struct wfs_object *object, size_t block)
{
    assert(object->blocks[block].state == WFS_BLOCK_MISSING);
    if (object->file_has_failed)
        return WFS_CLAIM_IMPOSSIBLE;
    wfs_claim claim = wfs_block_file_claim(&object->file, block);
    if (claim == WFS_CLAIM_NEEDLESS)
        object->blocks[block].state = WFS_BLOCK_STORED;
    if (claim == WFS_CLAIM_TAKEN && object->ignores_claims)
        return WFS_CLAIM_IMPOSSIBLE;
    return claim;
}

/* How many blocks from FIRST on, which has the claim CLAIM, go into one run. */
static size_t claim_following(struct wfs_object *object, size_t first, size_t end, wfs_claim claim)
{
    uint64_t longest =
        wfs_min(object->longest_run, READ_AHEAD_MEMORY / object->settings.connections);
    size_t limit = wfs_min(object->block_count, first + longest / WFS_BLOCK_SIZE);
    size_t block = first + 1;
    for (; block < limit; block++) {
        wfs_block known = object->blocks[block];
        if (known.state != WFS_BLOCK_MISSING || (block >= end && !known.is_announced))
            break;
        wfs_claim next = claim_block(object, block);
        if (next == claim)
            continue;
        if (next == WFS_CLAIM_GRANTED)
            wfs_block_file_unclaim(&object->file, block, 1);
        break;
    }
    return block - first;
}

static wfs_run *new_run(struct wfs_object *object, size_t first, size_t count)
{
    uint64_t offset = first * WFS_BLOCK_SIZE;
    uint64_t length = wfs_min(count * WFS_BLOCK_SIZE, object->size - offset);
    drop_kept_runs(length, false);
    drop_kept_runs(length, true);
    WFS_AUTOFREE wfs_run *run = malloc(sizeof(*run));
    if (!run)
        return NULL;
    char *buffer = take_buffer(length);
    if (!buffer)
        return NULL;
    wfs_blocks.memory += length;
    *run = (wfs_run){
        .object = object,
        .first = first,
        .count = count,
        .range = {.offset = offset, .length = length, .object_size = object->size, .to = buffer}};
    wfs_cond_init(&run->grown);
    return WFS_STEAL(run);
}

int wfs_run_queue(struct wfs_object *object, size_t first, size_t end, wfs_claim *claim)
{
    *claim = claim_block(object, first);
    if (*claim == WFS_CLAIM_NEEDLESS || *claim == WFS_CLAIM_TAKEN)
        return 0;
    size_t count = claim_following(object, first, end, *claim);
    wfs_run *run = new_run(object, first, count);
    if (!run) {
        if (*claim == WFS_CLAIM_GRANTED)
            wfs_block_file_unclaim(&object->file, first, count);
        return -ENOMEM;
    }
    run->is_claimed = *claim == WFS_CLAIM_GRANTED;
    for (size_t i = 0; i < count; i++) {
        wfs_block *block = &object->blocks[first + i];
        *block = (wfs_block){.state = WFS_BLOCK_IN_RUN, .is_unread = block->is_announced};
        run->unread += block->is_unread;
    }
    TAILQ_INSERT_TAIL(&wfs_blocks.runs, run, link);
    return 0;
}

wfs_run *wfs_run_find(const struct wfs_object *object, size_t block)
{
    wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs);
    while (run->object != object || block < run->first || block >= run->first + run->count)
        run = TAILQ_NEXT(run, link);
    return run;
}

/* A block that another process has claimed is passed over, so that processes share the work. If
 * that one is killed, the reader who needs the block fetches it. */
static wfs_run *queue_from(struct wfs_announcement *announcement)
{
    struct wfs_object *object = announcement->object;
    for (; announcement->next < announcement->end; announcement->next++) {
        size_t block = announcement->next;
        if (object->blocks[block].state != WFS_BLOCK_MISSING || !object->blocks[block].is_announced)
            continue;
        wfs_claim claim;
        if (wfs_run_queue(object, block, block, &claim) < 0)
            return NULL;
        if (object->blocks[block].state == WFS_BLOCK_IN_RUN)
            return wfs_run_find(object, block);
    }
    return NULL;
}

static bool is_being_cached(const struct wfs_object *object)
{
    return object->file.writer >= 0 && !object->lacks_room && !object->file_has_failed;
}

/* Only a run that will be stored can be fetched early, or it would wait in memory. */
static struct wfs_announcement *next_announcement(unsigned most_runs)
{
    struct wfs_announcement *idlest = TAILQ_FIRST(&wfs_blocks.announcements);
    for (struct wfs_announcement *at = idlest;
         at && idlest->object->fetchers >= most_runs && is_being_cached(at->object);
         at = TAILQ_NEXT(at, link))
        if (at->object->fetchers < idlest->object->fetchers)
            idlest = at;
    return idlest;
}

wfs_run *wfs_run_next(unsigned most_runs)
{
    uint64_t ahead = 0;
    for (wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs); run; run = TAILQ_NEXT(run, link)) {
        if (run->state == WFS_RUN_QUEUED)
            return run;
        if (run->state == WFS_RUN_ACTIVE || run->unread)
            ahead += run->range.length;
    }
    while (ahead < READ_AHEAD_MEMORY && !TAILQ_EMPTY(&wfs_blocks.announcements)) {
        struct wfs_announcement *next = next_announcement(most_runs);
        wfs_run *run = queue_from(next);
        if (run) {
            run->is_early = next != TAILQ_FIRST(&wfs_blocks.announcements);
            return run;
        }
        TAILQ_REMOVE(&wfs_blocks.announcements, next, link);
        free(next);
    }
    return NULL;
}

/* Without memory for its place in the order, a range is fetched when its reader comes. */
void wfs_blocks_announce(struct wfs_object *object, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++)
        object->blocks[i].is_announced = object->blocks[i].state == WFS_BLOCK_MISSING;
    struct wfs_announcement *last = TAILQ_LAST(&wfs_blocks.announcements, wfs_announcements);
    if (last && last->object == object && first >= last->next && first <= last->end) {
        last->end = wfs_max(last->end, end);
        return;
    }
    struct wfs_announcement *added = malloc(sizeof(*added));
    if (!added)
        return;
    *added = (struct wfs_announcement){.object = object, .next = first, .end = end};
    TAILQ_INSERT_TAIL(&wfs_blocks.announcements, added, link);
}

void wfs_blocks_withdraw_announcements(struct wfs_object *object)
{
    for (struct wfs_announcement *at = TAILQ_FIRST(&wfs_blocks.announcements), *next; at;
         at = next) {
        next = TAILQ_NEXT(at, link);
        if (at->object != object)
            continue;
        TAILQ_REMOVE(&wfs_blocks.announcements, at, link);
        free(at);
    }
    for (size_t i = 0; i < object->block_count; i++)
        object->blocks[i].is_announced = false;
}

void wfs_blocks_settle(struct wfs_object *object)
{
    if (object->is_open || object->fetchers)
        return;
    assert(!object->has_unflushed);
    wfs_block_file_close(&object->file);
    forget_blocks_in_file(object);
    object->lacks_room = object->ignores_claims = object->must_be_whole = false;
    if (!object->is_abandoned)
        return;
    for (wfs_run *run = TAILQ_FIRST(&wfs_blocks.runs), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        if (run->object == object)
            wfs_run_drop(run, 0);
    }
    LIST_REMOVE(object, link);
    free(object->blocks);
    free(object);
    if (TAILQ_EMPTY(&wfs_blocks.runs))
        wfs_blocks_free_spares();
}
