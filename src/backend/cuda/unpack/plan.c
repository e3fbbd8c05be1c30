#include "backend/cuda/unpack/plan.h"

#include <assert.h>

#include "decode/packed/packed.h"
#include "os/pages.h"

/* Less is decoded sooner by the processor. */
#define MIN_PACKED WFS_MIB
/* Of blocks, read at a time. */
#define OFFSETS 4096
/* A job zeroes a gap up to this size. A block serves the next tensor too if no more lies between.
 */
#define MAX_BETWEEN (64 * WFS_KIB)
/* A target's buffer, so that it is never joined to one of the caller's. */
#define RING_BUFFER UINT64_MAX

typedef struct planner {
    wfs_unpack_plan *plan;
    const wfs_transfer *given;
    uint64_t ring;
    uint64_t place;       /* of the next block in the ring */
    uint64_t at;          /* in the given layout */
    uint32_t last_source; /* of the last step */

    const wfs_source *source; /* of the offsets */
    uint64_t first;
    size_t count;
    uint64_t offsets[OFFSETS + 1];
} planner;

void wfs_unpack_plan_clear(wfs_unpack_plan *plan)
{
    free(plan->carried.layout.ranges);
    free(plan->carried.targets);
    wfs_pages_free(plan->steps, plan->capacity * sizeof(*plan->steps));
}

bool wfs_unpack_is_worthwhile(const wfs_transfer *transfer)
{
    const wfs_layout *layout = &transfer->layout;
    uint64_t sum = 0;
    for (size_t i = wfs_layout_seek(layout, transfer->done);
         layout->decoder_count && i < layout->range_count && sum < MIN_PACKED; i++)
        sum += wfs_range_only_unpacks(layout, &layout->ranges[i]) ? layout->ranges[i].length : 0;
    return sum >= MIN_PACKED;
}

/* Carries LENGTH bytes to an ADDRESS in BUFFER: those of RANGE, from its `from`, or else zeros. */
static int carry(planner *p, const wfs_range *range, uint64_t length, uint64_t buffer,
                 uint64_t address, wfs_error *error)
{
    wfs_layout *layout = &p->plan->carried.layout;
    if (range && !wfs_layout_append(layout, &(wfs_range){layout->length, length, range->from,
                                                         range->source, range->decoder}))
        return wfs_fail_memory(error);
    layout->length += length;
    return wfs_transfer_add_target(&p->plan->carried, buffer, address, error);
}

/* Points BOUNDS at the offsets of block NUMBER and the next, or at NULL if they are impossible. */
static int find_block(planner *p, wfs_source *source, const wfs_extent *extent, uint64_t number,
                      const uint64_t **bounds, wfs_error *error)
{
    if (source != p->source || number - p->first >= p->count) {
        p->source = source;
        p->first = number;
        p->count = wfs_min(wfs_packed_blocks(extent->coding.outer_size) - number, OFFSETS);
        WFS_TRY(wfs_source_read(source, wfs_packed_entry(extent, number), p->offsets,
                                (p->count + 1) * sizeof(uint64_t), error));
    }
    const uint64_t *found = p->offsets + (number - p->first);
    uint64_t size = found[1] - found[0];
    bool is_possible =
        wfs_block_size_is_possible(size) && wfs_within(found[0], size, wfs_source_size(source));
    *bounds = is_possible ? found : NULL;
    return 0;
}

static wfs_unpack_step *last_step(const planner *p)
{
    return p->plan->count ? &p->plan->steps[p->plan->count - 1] : NULL;
}

/* Sends the block of STEP to the ring, unless the step before has. */
static int bring(planner *p, uint32_t source, const uint64_t *bounds, wfs_unpack_step *step,
                 wfs_error *error)
{
    const wfs_layout *carried = &p->plan->carried.layout;
    const wfs_unpack_step *last = last_step(p);
    if (last && p->last_source == source && last->job.seed == step->job.seed &&
        carried->length - last->start <= last->job.size + MAX_BETWEEN) {
        step->job.from = last->job.from;
        step->job.size = last->job.size;
        step->start = last->start;
    } else {
        uint64_t size = bounds[1] - bounds[0];
        uint64_t place = p->place + size > WFS_UNPACK_RING ? 0 : p->place;
        step->job.from = (uint32_t)place;
        step->job.size = (uint32_t)size;
        step->start = carried->length;
        wfs_range block = {.from = bounds[0], .source = source, .decoder = WFS_PLAIN};
        WFS_TRY(carry(p, &block, size, RING_BUFFER, p->ring + place, error));
        p->place = place + size;
    }
    step->needs = carried->length;
    p->last_source = source;
    return 0;
}

/* Adds a step for the start of PIECE, and returns its bytes. That is 0 where the file's table is
 * damaged, which the processor's decoder will then report. */
static int add_step(planner *p, const wfs_range *piece, uint64_t to, wfs_error *error)
{
    const wfs_layout *layout = &p->given->layout;
    const wfs_decoder *decoder = &layout->decoders[piece->decoder];
    const wfs_extent *extent = &decoder->stored.extent;
    uint64_t original = wfs_decoder_original_offset(decoder) + piece->from;
    uint64_t number = original / WFS_BLOCK;
    assert(p->plan->count < p->plan->capacity);
    wfs_unpack_step *step = &p->plan->steps[p->plan->count];
    *step = (wfs_unpack_step){{to, wfs_packed_seed(extent, number), .skip = original % WFS_BLOCK},
                              p->at};
    wfs_unpack_job *job = &step->job;
    job->length = (uint32_t)wfs_packed_length(extent, number);
    job->count = (uint32_t)wfs_min(job->length - job->skip, piece->length);
    const uint64_t *bounds = NULL;
    WFS_TRY(find_block(p, layout->sources[piece->source], extent, number, &bounds, error));
    if (!bounds)
        return 0;
    WFS_TRY(bring(p, piece->source, bounds, step, error));
    p->plan->count++;
    return (int)job->count;
}

/* Plans the zeros from the cursor to END, which lie in TARGET. */
static int plan_gap(planner *p, uint64_t end, const wfs_target *target, wfs_error *error)
{
    uint64_t length = end - p->at;
    uint64_t to = target->address + (p->at - target->offset);
    wfs_unpack_step *last = last_step(p);
    bool follows_step =
        last && last->offset + last->job.count == p->at && last->job.to + last->job.count == to;
    p->at = end;
    if (!follows_step || length > MAX_BETWEEN)
        return carry(p, NULL, length, target->buffer, to, error);
    last->job.zeros = (uint32_t)length;
    return 0;
}

/* Plans some of what lies at the cursor, up to the end of RANGE or of the gap before it. */
static int plan_piece(planner *p, const wfs_range *range, const wfs_target *target,
                      wfs_error *error)
{
    const wfs_layout *layout = &p->given->layout;
    uint64_t target_end = target->offset + target->length;
    if (!range)
        return plan_gap(p, wfs_min(layout->length, target_end), target, error);
    if (range->offset > p->at)
        return plan_gap(p, wfs_min(range->offset, target_end), target, error);
    uint64_t length = wfs_min(range->offset + range->length, target_end) - p->at;
    uint64_t to = target->address + (p->at - target->offset);
    wfs_range piece = {p->at, length, range->from + (p->at - range->offset), range->source,
                       range->decoder};
    if (wfs_range_only_unpacks(layout, range)) {
        int count = add_step(p, &piece, to, error);
        WFS_TRY(count);
        p->at += (uint64_t)count;
        if (count)
            return 0;
    }
    p->at += length;
    return carry(p, &piece, length, target->buffer, to, error);
}

/* A step ends with its block, its range or its target. */
static size_t max_steps(const wfs_transfer *transfer)
{
    const wfs_layout *layout = &transfer->layout;
    return (layout->length - transfer->done) / WFS_BLOCK + 2 * layout->range_count +
           transfer->target_count;
}

int wfs_unpack_plan_make(wfs_unpack_plan *plan, const wfs_transfer *transfer, uint64_t ring,
                         wfs_error *error)
{
    const wfs_layout *layout = &transfer->layout;
    WFS_AUTOFREE planner *p = malloc(sizeof(*p));
    /* The link waits for the plan, half of whose time would be faults on small pages. */
    plan->capacity = max_steps(transfer);
    if (!p || !(plan->steps = wfs_pages_new(plan->capacity * sizeof(*plan->steps))))
        return wfs_fail_memory(error);
    *p = (planner){plan, transfer, ring, .at = transfer->done};
    wfs_transfer *carried = &plan->carried;
    *carried = (wfs_transfer){*layout, .done = transfer->done, .series = transfer->series};
    carried->layout.ranges = NULL;
    carried->layout.length = carried->layout.range_count = 0;
    WFS_TRY(carry(p, NULL, transfer->done, RING_BUFFER, 0, error));
    size_t range = wfs_layout_seek(layout, p->at);
    const wfs_target *target = &transfer->targets[wfs_transfer_seek(transfer, p->at)];
    while (p->at < layout->length) {
        const wfs_range *next = range < layout->range_count ? &layout->ranges[range] : NULL;
        WFS_TRY(plan_piece(p, next, target, error));
        range += next && p->at == next->offset + next->length;
        target += p->at == target->offset + target->length;
    }
    return 0;
}

/* No carried byte takes more of the ring than itself, but for what a turn leaves unused. */
uint64_t wfs_unpack_plan_limit(const wfs_unpack_plan *plan, size_t step)
{
    return step < plan->count ? plan->steps[step].start + WFS_UNPACK_RING - WFS_MAX_BLOCK
                              : UINT64_MAX;
}

uint64_t wfs_unpack_plan_done(const wfs_unpack_plan *plan, size_t steps)
{
    uint64_t done = plan->carried.done;
    if (steps) {
        const wfs_unpack_step *last = &plan->steps[steps - 1];
        done = last->offset + last->job.count + last->job.zeros + (done - last->needs);
    }
    return steps < plan->count ? wfs_min(done, plan->steps[steps].offset) : done;
}
