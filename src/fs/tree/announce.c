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

static struct wfs_sequence *sequence_at(wfs_sequences *sequences, uint64_t offset)
{
    for (size_t i = 0; i < wfs_min(sequences->count, WFS_COUNT(sequences->each)); i++) {
        struct wfs_sequence *sequence = &sequences->each[i];
        if (offset + NEAR >= sequence->reached && offset <= sequence->reached + NEAR)
            return sequence;
    }
    struct wfs_sequence *fresh = &sequences->each[sequences->count++ % WFS_COUNT(sequences->each)];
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

typedef struct window {
    uint64_t from;
    uint64_t to;
} window;

/* What is to be announced after this read, which may be nothing. */
static window follow(wfs_sequences *sequences, bool is_tensor, uint64_t offset, uint64_t size)
{
    WFS_LOCK(&sequences->lock);
    struct wfs_sequence *sequence = sequence_at(sequences, offset);
    sequence->start = wfs_min(sequence->start, offset);
    sequence->reached = wfs_max(sequence->reached, offset + size);
    sequence->bytes += size;
    uint64_t lead = lead_of(sequence, is_tensor);
    window ahead = {wfs_max(sequence->announced, offset), sequence->reached + lead};
    if (!lead || ahead.to < ahead.from + wfs_min(lead / 2, STEP))
        return (window){0};
    sequence->announced = ahead.to;
    return ahead;
}

/* A read meets any fault again. */
void wfs_announce_ahead(wfs_sequences *sequences, const wfs_layout *layout, bool is_tensor,
                        uint64_t offset, uint64_t size)
{
    window ahead = follow(sequences, is_tensor, offset, size);
    wfs_error ignored;
    if (ahead.to)
        wfs_layout_announce(layout, ahead.from, ahead.to - ahead.from, &ignored);
}
