#include "fs/tree/announce.h"

#include "base/size.h"

/* The kernel's own requests overtake one another within this. */
#define NEAR WFS_MIB
/* More than the kernel reads for a look at a file's first bytes. */
#define MIN_SEQUENCE (256 * WFS_KIB)
/* Whoever goes on from a tensor's first byte is likely to want all of it. */
#define TENSOR_LEAD_FACTOR 32
/* Any other lead grows with the square of the sequence, and equals it at this length. */
#define EVEN_SEQUENCE (4 * WFS_MIB)
/* Sixteen of the longest requests. */
#define MAX_LEAD (128 * WFS_MIB)
/* Less than this at a time would make the requests short. */
#define STEP (8 * WFS_MIB)

static struct wfs_sequence *sequence_at(wfs_announcer *announcer, uint64_t offset)
{
    for (size_t i = 0; i < wfs_min(announcer->count, WFS_COUNT(announcer->each)); i++) {
        struct wfs_sequence *sequence = &announcer->each[i];
        if (offset + NEAR >= sequence->reached && offset <= sequence->reached + NEAR)
            return sequence;
    }
    struct wfs_sequence *fresh = &announcer->each[announcer->count++ % WFS_COUNT(announcer->each)];
    *fresh = (struct wfs_sequence){.start = offset, .reached = offset};
    return fresh;
}

static uint64_t lead_of(const struct wfs_sequence *sequence, bool is_tensor)
{
    uint64_t bytes = wfs_min(sequence->bytes, MAX_LEAD);
    if (bytes < MIN_SEQUENCE || sequence->bytes <= (sequence->reached - sequence->start) / 2)
        return 0;
    if (is_tensor && sequence->start == 0)
        return wfs_min(bytes * TENSOR_LEAD_FACTOR, MAX_LEAD);
    return wfs_min(bytes * bytes / EVEN_SEQUENCE, MAX_LEAD);
}

static void announce(const wfs_layout *layout, uint64_t from, uint64_t to)
{
    for (size_t i = wfs_layout_seek(layout, from);
         i < layout->range_count && layout->ranges[i].offset < to; i++) {
        const wfs_range *range = &layout->ranges[i];
        uint64_t skipped = wfs_sub_sat(from, range->offset);
        if (range->decoder == WFS_PLAIN && range->source < layout->held_count)
            wfs_source_announce(layout->sources[range->source], range->from + skipped,
                                wfs_min(range->length, to - range->offset) - skipped);
    }
}

void wfs_announce_ahead(wfs_announcer *announcer, const wfs_layout *layout, bool is_tensor,
                        uint64_t offset, uint64_t size)
{
    WFS_LOCK(&announcer->lock);
    struct wfs_sequence *sequence = sequence_at(announcer, offset);
    sequence->start = wfs_min(sequence->start, offset);
    sequence->reached = wfs_max(sequence->reached, offset + size);
    sequence->bytes += size;
    uint64_t lead = lead_of(sequence, is_tensor);
    uint64_t from = wfs_max(sequence->announced, offset);
    uint64_t to = sequence->reached + lead;
    if (!lead || from >= layout->length || to < from + wfs_min(lead / 2, STEP))
        return;
    sequence->announced = to;
    announce(layout, from, wfs_min(to, layout->length));
}
