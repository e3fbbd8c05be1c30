#include "layout/transfer.h"

#include "base/size.h"

void wfs_transfer_clear(wfs_transfer *transfer)
{
    wfs_layout_clear(&transfer->layout);
    free(transfer->targets);
    *transfer = (wfs_transfer){0};
}

int wfs_transfer_add_target(wfs_transfer *transfer, uint64_t buffer, uint64_t address,
                            wfs_error *error)
{
    size_t count = transfer->target_count;
    wfs_target *last = count ? &transfer->targets[count - 1] : NULL;
    uint64_t offset = count ? last->offset + last->length : 0;
    wfs_target target = {offset, transfer->layout.length - offset, address, buffer};
    if (!wfs_within(address, target.length, UINT64_MAX))
        return wfs_fail(error, EINVAL, "the destination's address overflows");
    if (count && last->buffer == buffer && last->address + last->length == address)
        last->length += target.length;
    else if (target.length && !WFS_APPEND(transfer->targets, transfer->target_count, target))
        return wfs_fail_memory(error);
    return 0;
}

size_t wfs_transfer_seek(const wfs_transfer *transfer, uint64_t offset)
{
    return wfs_sub_sat(WFS_BISECT(i, transfer->target_count, transfer->targets[i].offset > offset),
                       1);
}

/* What a decoder reads is not known here, so such ranges are fetched as they are read. */
int wfs_transfer_begin(wfs_transfer *transfer, wfs_error *error)
{
    wfs_layout *layout = &transfer->layout;
    WFS_TRY(wfs_layout_hold(layout, error));
    if (!wfs_transfer_has_high_latency(transfer))
        return 0;
    for (size_t i = wfs_layout_seek(layout, transfer->done); i < layout->range_count; i++) {
        const wfs_range *range = &layout->ranges[i];
        uint64_t skipped = wfs_sub_sat(transfer->done, range->offset);
        if (range->decoder == WFS_PLAIN && range->source < layout->held_count)
            wfs_source_announce(layout->sources[range->source], range->from + skipped,
                                range->length - skipped);
    }
    return 0;
}

bool wfs_transfer_has_high_latency(const wfs_transfer *transfer)
{
    for (size_t i = 0; i < transfer->layout.source_count; i++)
        if (wfs_source_has_high_latency(transfer->layout.sources[i]))
            return true;
    return false;
}

void wfs_traffic_add(wfs_traffic *sum, const wfs_traffic *more)
{
    sum->staged += more->staged;
    sum->mapped += more->mapped;
    sum->kernel += more->kernel;
    sum->direct += more->direct;
}
