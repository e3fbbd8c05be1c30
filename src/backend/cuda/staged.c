/* The staged path: readers fill the pinned slots of a ring, whatever tensors their spans hold. */
#include <string.h>

#include "backend/cuda/pump.h"
#include "base/clock.h"
#include "os/pages.h"

/* With this many batches in flight the link is busy, so the next waits until it is full. */
#define BUSY_DEPTH 2
#define FULL_DEPTH 3
#define DISK_SAMPLES 8

/* In order of their starts, with neighbours joined. */
void wfs_staged_add(wfs_pump *pump, wfs_span span)
{
    size_t place = WFS_BISECT(i, pump->span_count, pump->spans[i].start > span.start);
    wfs_span *next = &pump->spans[place];
    if (place && next[-1].end == span.start && next[-1].reason == span.reason) {
        next[-1].end = span.end;
        return;
    }
    memmove(next + 1, next, (pump->span_count++ - place) * sizeof(span));
    *next = span;
}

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
static wfs_reason reason_at_cursor(const wfs_pump *pump, size_t readers)
{
    if (!wfs_pump_may_deal(pump, WFS_HUGE_PAGE))
        return WFS_NO_REASON;
    wfs_reason obstacle = wfs_mapped_obstacle(pump);
    if (obstacle || !pump->shares || pump->processors == 1)
        return obstacle;
    /* No more than the readers manage while a window is registered, or the end would wait. */
    const wfs_jobs *jobs = &pump->slot_jobs;
    uint64_t each = wfs_pace_reading(&pump->pace, pump->window_size);
    uint64_t waiting = pump->ring ? (jobs->dealt - jobs->taken) * pump->ring->slot_size : 0;
    return waiting < each * readers ? WFS_LINK_IDLE : WFS_NO_REASON;
}

static wfs_span cut_slot(wfs_pump *pump, wfs_reason reason)
{
    wfs_span rest = {pump->cursor, wfs_min(pump->transfer->layout.length, pump->limit), reason};
    wfs_span *from = pump->span_count ? pump->spans : &rest;
    wfs_span cut = *from;
    from->start = cut.end = wfs_min(from->end, from->start + pump->ring->slot_size);
    pump->cursor = rest.start;
    if (pump->span_count && from->start == from->end)
        memmove(from, from + 1, --pump->span_count * sizeof(*from));
    return cut;
}

/* Beside the mapped path it has to last through a registration. By itself, half is enough, and
 * stays in the processor's cache, from where the link then takes the bytes. */
static void size_ring(wfs_pump *pump, size_t readers, bool is_alone)
{
    wfs_ring *ring = pump->ring;
    uint64_t whole = ring->capacity * ring->slot_size;
    uint64_t size = ring->kind != WFS_RING_CACHE ? whole
                    : is_alone                   ? whole / 2
                                                 : wfs_pace_ring(readers, whole);
    ring->slot_count = wfs_max(size / ring->slot_size, 2);
}

static int take_ring(wfs_pump *pump, size_t readers, const wfs_progress_hook *progress,
                     wfs_error *error)
{
    wfs_ring_kind kind = needs_disk(pump->transfer, pump->io) ? WFS_RING_DISK : WFS_RING_CACHE;
    WFS_TRY(wfs_ring_take(pump->gpu, kind, progress, &pump->ring, error));
    size_ring(pump, readers, pump->is_paused || !wfs_jobs_pending(&pump->window_jobs));
    return 0;
}

/* When mapping pauses or goes on, the ring runs empty and changes its size. False meanwhile. */
static bool follow_pause(wfs_pump *pump, size_t readers)
{
    wfs_reason obstacle = wfs_mapped_obstacle(pump);
    bool is_paused = obstacle == WFS_MAPPING_SLOW || obstacle == WFS_NO_SIDE;
    if (is_paused != pump->is_paused && pump->ring) {
        if (pump->slot_jobs.dealt != pump->arrived)
            return false;
        size_ring(pump, readers, is_paused);
    }
    pump->is_paused = is_paused;
    return true;
}

int wfs_staged_deal(wfs_pump *pump, size_t readers, const wfs_progress_hook *progress,
                    wfs_error *error)
{
    wfs_jobs *jobs = &pump->slot_jobs;
    if (!follow_pause(pump, readers))
        return 0;
    while (!pump->ring || jobs->dealt - pump->arrived < pump->ring->slot_count) {
        wfs_reason reason =
            pump->span_count ? pump->spans->reason : reason_at_cursor(pump, readers);
        if (!reason)
            break;
        if (!pump->ring)
            WFS_TRY(take_ring(pump, readers, progress, error));
        wfs_slot *slot = &pump->slots[jobs->dealt % pump->ring->slot_count];
        slot->span = cut_slot(pump, reason);
        slot->is_ready = false;
        jobs->dealt++;
    }
    return 0;
}

static uint64_t microseconds_since(clockid_t clock, double since)
{
    return (uint64_t)((wfs_clock(clock) - since) * 1e6);
}

bool wfs_staged_read(wfs_pump *pump, wfs_reading *reading)
{
    uint64_t number;
    if (!wfs_jobs_take(&pump->slot_jobs, &number))
        return false;
    const wfs_ring *ring = pump->ring;
    size_t index = number % ring->slot_count;
    wfs_slot *slot = &pump->slots[index];
    uint64_t length = slot->span.end - slot->span.start;
    double began = wfs_now();
    double used = wfs_clock(CLOCK_THREAD_CPUTIME_ID);
    wfs_error error;
    if (wfs_read_ranges(&pump->transfer->layout, slot->span.start,
                        ring->slots + index * ring->slot_size, length, reading, &error) == 0)
        slot->is_ready = true;
    else if (!atomic_exchange(&pump->failed, true))
        pump->error = error;
    pump->read_bytes += length;
    pump->processor_time += microseconds_since(CLOCK_THREAD_CPUTIME_ID, used);
    pump->read_time += microseconds_since(CLOCK_MONOTONIC, began);
    return true;
}

/* How many slots to send now. They lie in one segment, and their spans follow one another. */
static size_t next_batch(const wfs_pump *pump)
{
    const wfs_ring *ring = pump->ring;
    size_t first = pump->slot_jobs.sent % ring->slot_count;
    const wfs_slot *slots = &pump->slots[first];
    size_t most = wfs_min(wfs_min(ring->segment - first % ring->segment, ring->slot_count - first),
                          wfs_jobs_pending(&pump->slot_jobs));
    size_t ready = 0;
    for (; ready < most && slots[ready].is_ready; ready++)
        if (ready && (slots[ready].span.start != slots[ready - 1].span.end ||
                      slots[ready - 1].span.end - slots[ready - 1].span.start != ring->slot_size))
            most = ready--;

    /* Beside the mapped path, what is read only waits for the link to have room. */
    uint64_t depth = wfs_queue_depth(pump->queue);
    uint64_t wanted = wfs_mapped_backlog(pump);
    bool is_due = wanted && !pump->span_count ? pump->queue->backlog < wanted
                  : wanted                    ? ready == most || depth < BUSY_DEPTH
                                              : depth < (ready == most ? FULL_DEPTH : BUSY_DEPTH);
    return is_due && depth < WFS_QUEUE_DEPTH ? ready : 0;
}

/* The ring's first turns also start the readers, and fault in its pages. */
static void note_alone(wfs_pump *pump)
{
    double now = wfs_now();
    if (pump->slot_jobs.sent > 2 * pump->ring->capacity)
        wfs_pace_note_alone(&pump->pace, now, now - pump->noted_at, pump->sent - pump->noted_sent);
    pump->noted_at = now;
    pump->noted_sent = pump->sent;
}

int wfs_staged_send(wfs_pump *pump, wfs_error *error)
{
    wfs_ring *ring = pump->ring;
    size_t count = ring ? next_batch(pump) : 0;
    if (!count)
        return 0;
    const wfs_transfer *transfer = pump->transfer;
    size_t first = pump->slot_jobs.sent % ring->slot_count;
    const wfs_slot *slots = &pump->slots[first];
    wfs_ring_pin(pump->gpu, ring, first);
    if (!wfs_jobs_pending(&pump->window_jobs))
        wfs_queue_turn(pump->queue);
    const char *from = ring->slots + first * ring->slot_size;
    uint64_t end = slots[count - 1].span.end;
    uint64_t at = slots->span.start;
    for (size_t i = wfs_transfer_seek(transfer, at); at < end; i++) {
        const wfs_target *target = &transfer->targets[i];
        uint64_t length = wfs_min(end, target->offset + target->length) - at;
        WFS_CUDA_TRY(pump->gpu->cu, "copying",
                     MemcpyHtoDAsync(target->address + (at - target->offset), from, length,
                                     wfs_queue_stream(pump->queue)));
        from += length;
        at += length;
    }
    for (size_t i = 0; i < count; i++)
        pump->staged_for[slots[i].span.reason] += slots[i].span.end - slots[i].span.start;
    wfs_batch batch = {slots->span.start, end - slots->span.start, .slots = count};
    pump->slot_jobs.sent += count;
    pump->traffic.staged += batch.length;
    pump->sent += batch.length;
    if (pump->is_paused)
        note_alone(pump);
    WFS_TRY(wfs_queue_issue(pump->queue, batch, error));
    return 1;
}
