#include "backend/cuda/upload/staged.h"

#include "base/clock.h"
#include "os/pages.h"

/* With this many batches in flight the link is busy, so the next waits until it is full. */
#define BUSY_DEPTH 2
#define FULL_DEPTH 3
#define DISK_SAMPLES 8
#define FEW_READERS 4
/* Microseconds. The sender of few readers naps, which lets their ring turn about once in this time
 * divided by their number. So a reader that could fill the ring sooner is held back by its size.
 * Slower ones gain nothing from a larger ring. */
#define SHORTEST_TURN 2800
/* The turns from which the readers' speed is judged. The first also faults in the ring's pages. */
#define JUDGED_TURNS 8

/* Whether a sample of what is left will have to come from the disk. */
static bool needs_disk(const wfs_transfer *transfer, wfs_io io)
{
    const wfs_layout *layout = &transfer->layout;
    uint64_t step = (layout->length - transfer->done) / DISK_SAMPLES;
    bool cached = io != WFS_IO_DIRECT;
    for (uint64_t i = 0; cached && i < DISK_SAMPLES; i++) {
        uint64_t at = transfer->done + i * step + step / 2;
        size_t index = wfs_layout_seek(layout, at);
        const wfs_range *range = index < layout->range_count ? &layout->ranges[index] : NULL;
        wfs_source *source = range ? layout->sources[range->source] : NULL;
        if (!range || range->decoder != WFS_PLAIN || wfs_source_hold(source, NULL) < 0)
            continue;
        cached = wfs_source_is_cached(source, range->from + wfs_sub_sat(at, range->offset), 1);
        wfs_source_release(source);
    }
    return !cached;
}

/* Why bytes at the cursor may be staged now, if they may. */
static wfs_reason reason_at_cursor(const wfs_staged *self, size_t readers)
{
    if (!wfs_cursor_may_deal(&self->state->cursor, WFS_HUGE_PAGE))
        return WFS_NO_REASON;
    wfs_reason obstacle = wfs_mapped_obstacle(self->mapped);
    if (obstacle || !self->mapped->shares || self->state->processors == 1)
        return obstacle;
    /* No more than the readers manage while a window is registered, or the end would wait. */
    const wfs_upload_jobs *jobs = &self->jobs;
    uint64_t each = wfs_balancer_reading(&self->state->link.balancer, self->mapped->window_size);
    uint64_t waiting = self->ring ? (jobs->dealt - jobs->taken) * self->ring->slot_size : 0;
    return waiting < each * readers ? WFS_LINK_IDLE : WFS_NO_REASON;
}

static bool is_outgrown(const wfs_staged *self)
{
    const wfs_reader_totals *totals = &self->state->readers;
    uint64_t turns = self->small_size ? totals->bytes / self->small_size : 0;
    return turns >= JUDGED_TURNS && totals->processor_time < turns * SHORTEST_TURN;
}

/* Beside the mapped path it has to last through a registration. By itself, half is enough, and
 * half of that for few readers, unless they are fast. It then stays in the processor's cache, from
 * where the link takes the bytes. */
static void size_ring(wfs_staged *self, size_t readers, bool is_alone)
{
    wfs_ring *ring = self->ring;
    uint64_t size = ring->capacity * ring->slot_size;
    bool are_few_and_slow = readers <= FEW_READERS && !is_outgrown(self);
    self->small_size = 0;
    if (ring->kind == WFS_RING_CACHE) {
        if (!is_alone)
            size = wfs_balancer_ring(readers, size);
        else if (are_few_and_slow)
            size = self->small_size = size / 4;
        else
            size /= 2;
    }
    ring->slot_count = wfs_max(size / ring->slot_size, 2);
}

static int take_ring(wfs_staged *self, size_t readers, const wfs_progress_hook *progress,
                     wfs_error *error)
{
    wfs_ring_kind kind =
        needs_disk(self->state->transfer, self->state->io) ? WFS_RING_DISK : WFS_RING_CACHE;
    WFS_TRY(wfs_ring_take(self->rings, kind, progress, &self->ring, error));
    size_ring(self, readers, self->is_alone || !wfs_jobs_pending(&self->mapped->jobs));
    return 0;
}

/* When mapping pauses or goes on, or the ring proves too small, that runs empty and changes its
 * size. False meanwhile. */
static bool fit_ring(wfs_staged *self, size_t readers)
{
    bool is_paused = wfs_mapped_obstacle(self->mapped) == WFS_MAPPING_SLOW;
    bool has_changed = is_paused != self->is_alone;
    if (self->ring && (has_changed || is_outgrown(self))) {
        if (self->jobs.dealt != self->arrived)
            return false;
        size_ring(self, readers, is_paused || !has_changed);
    }
    self->is_alone = is_paused;
    return true;
}

int wfs_staged_deal(wfs_staged *self, size_t readers, const wfs_progress_hook *progress,
                    wfs_error *error)
{
    wfs_cursor *cursor = &self->state->cursor;
    wfs_upload_jobs *jobs = &self->jobs;
    if (!fit_ring(self, readers))
        return 0;
    while (!self->ring || jobs->dealt - self->arrived < self->ring->slot_count) {
        wfs_reason reason =
            cursor->skipped_count ? cursor->skipped->reason : reason_at_cursor(self, readers);
        if (!reason)
            break;
        if (!self->ring)
            WFS_TRY(take_ring(self, readers, progress, error));
        wfs_slot *slot = &self->slots[jobs->dealt % self->ring->slot_count];
        slot->span = wfs_cursor_cut(cursor, self->ring->slot_size, reason);
        slot->is_ready = false;
        jobs->dealt++;
    }
    return 0;
}

static uint64_t microseconds_since(clockid_t clock, double since)
{
    return (uint64_t)((wfs_clock(clock) - since) * 1e6);
}

bool wfs_staged_read(wfs_staged *self, wfs_reading *reading)
{
    wfs_reader_totals *totals = &self->state->readers;
    uint64_t number;
    if (!wfs_jobs_take(&self->jobs, &number))
        return false;
    const wfs_ring *ring = self->ring;
    size_t index = number % ring->slot_count;
    wfs_slot *slot = &self->slots[index];
    uint64_t length = slot->span.end - slot->span.start;
    double began = wfs_now();
    double used = wfs_clock(CLOCK_THREAD_CPUTIME_ID);
    wfs_error error;
    if (wfs_read_ranges(&self->state->transfer->layout, slot->span.start,
                        ring->slots + index * ring->slot_size, length, reading, &error) == 0)
        slot->is_ready = true;
    else if (!atomic_exchange(&totals->failed, true))
        totals->error = error;
    totals->bytes += length;
    totals->processor_time += microseconds_since(CLOCK_THREAD_CPUTIME_ID, used);
    totals->time += microseconds_since(CLOCK_MONOTONIC, began);
    return true;
}

/* Whether the link should get another batch now, which IS_FULL or could still grow. */
static bool is_due(const wfs_staged *self, bool is_full)
{
    const wfs_link *link = &self->state->link;
    uint64_t depth = wfs_queue_depth(link->queue);
    if (depth == WFS_QUEUE_DEPTH)
        return false;
    uint64_t wanted = wfs_mapped_backlog(self->mapped);
    if (!wanted)
        return depth < (is_full ? FULL_DEPTH : BUSY_DEPTH);
    if (self->state->cursor.skipped_count)
        return is_full || depth < BUSY_DEPTH;
    /* Beside the mapped path, what is read only waits for the link to have room. */
    return link->queue->backlog < wanted;
}

/* Whether the bytes of NEXT follow those of SLOT, in the layout and in the ring. */
static bool is_followed(const wfs_slot *slot, const wfs_slot *next, uint64_t slot_size)
{
    return next->span.start == slot->span.end && slot->span.end - slot->span.start == slot_size;
}

/* How many slots to send now. They lie in one segment, and their spans follow one another. */
static size_t next_batch(const wfs_staged *self)
{
    const wfs_ring *ring = self->ring;
    size_t first = self->jobs.sent % ring->slot_count;
    const wfs_slot *slots = &self->slots[first];
    size_t most = wfs_min(wfs_min(ring->segment - first % ring->segment, ring->slot_count - first),
                          wfs_jobs_pending(&self->jobs));
    size_t ready = 0;
    while (ready < most && slots[ready].is_ready) {
        if (ready && !is_followed(&slots[ready - 1], &slots[ready], ring->slot_size))
            most = ready;
        else
            ready++;
    }
    return is_due(self, ready == most) ? ready : 0;
}

/* The ring's first turns also start the readers, and fault in its pages. */
static void note_alone(wfs_staged *self)
{
    wfs_link *link = &self->state->link;
    double now = wfs_now();
    if (self->jobs.sent > 2 * self->ring->capacity)
        wfs_balancer_note_alone(&link->balancer, now, now - link->noted_at,
                                link->sent - link->noted_sent);
    wfs_link_mark(link);
}

int wfs_staged_send(wfs_staged *self, wfs_error *error)
{
    const wfs_gpu *gpu = self->state->gpu;
    wfs_link *link = &self->state->link;
    wfs_ring *ring = self->ring;
    size_t count = ring ? next_batch(self) : 0;
    if (!count)
        return 0;
    const wfs_transfer *transfer = self->state->transfer;
    size_t first = self->jobs.sent % ring->slot_count;
    const wfs_slot *slots = &self->slots[first];
    wfs_ring_pin(gpu, ring, first);
    if (!wfs_jobs_pending(&self->mapped->jobs))
        wfs_queue_next_stream(link->queue);
    const char *from = ring->slots + first * ring->slot_size;
    uint64_t end = slots[count - 1].span.end;
    uint64_t at = slots->span.start;
    for (size_t i = wfs_transfer_seek(transfer, at); at < end; i++) {
        const wfs_target *target = &transfer->targets[i];
        uint64_t length = wfs_min(end, target->offset + target->length) - at;
        WFS_CUDA_TRY(gpu->cu, "copying",
                     MemcpyHtoDAsync(target->address + (at - target->offset), from, length,
                                     wfs_queue_stream(link->queue)));
        from += length;
        at += length;
    }
    for (size_t i = 0; i < count; i++)
        self->bytes_for[slots[i].span.reason] += slots[i].span.end - slots[i].span.start;
    wfs_batch batch = {slots->span.start, end - slots->span.start, .slots = count};
    self->jobs.sent += count;
    link->traffic.staged += batch.length;
    link->sent += batch.length;
    if (self->is_alone)
        note_alone(self);
    else if (wfs_mapped_obstacle(self->mapped) == WFS_SIDE_COMING)
        wfs_link_mark(link);
    WFS_TRY(wfs_queue_issue(link->queue, batch, error));
    return 1;
}
