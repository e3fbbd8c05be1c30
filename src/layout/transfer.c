#include "layout/transfer.h"

#include "base/size.h"
#include "base/text.h"
#include "source/interrupt.h"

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

struct preparing {
    const wfs_transfer *transfer;
    const wfs_progress_hook *progress;
};

static bool is_stopped(void *context)
{
    const struct preparing *p = context;
    return wfs_progress_stops(p->progress, p->transfer->done, p->transfer->layout.length);
}

int wfs_transfer_prepare(wfs_transfer *transfer, const wfs_settings *settings,
                         const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_layout *layout = &transfer->layout;
    WFS_TRY(wfs_layout_hold(layout, error));
    /* The others want the file in the page cache, where streams do not put it. */
    bool may_stream = settings->io == WFS_IO_AUTO && settings->copy != WFS_PATH_MAPPED &&
                      !settings->pin && !transfer->series;
    for (size_t i = 0; may_stream && i < layout->held_count; i++)
        WFS_TRY(wfs_source_stream(layout->sources[i], (unsigned)settings->threads, error));
    if (!wfs_transfer_has_high_latency(transfer))
        return 0;
    struct preparing preparing = {transfer, progress};
    WFS_INTERRUPTIBLE(is_stopped, &preparing);
    return wfs_layout_announce(layout, transfer->done, layout->length - transfer->done, error);
}

bool wfs_transfer_has_high_latency(const wfs_transfer *transfer)
{
    for (size_t i = 0; i < transfer->layout.source_count; i++)
        if (wfs_source_has_high_latency(transfer->layout.sources[i]))
            return true;
    return false;
}

void wfs_transfer_log(const wfs_transfer *transfer, const char *destination, uint64_t bytes,
                      double seconds, size_t processors)
{
    const wfs_layout *layout = &transfer->layout;
    wfs_log("%s: %s to %s in %.3f s (%.2f GB/s); processors: %zu",
            layout->source_count ? wfs_source_path(layout->sources[0]) : "zeros", WFS_SIZE(bytes),
            destination, seconds, (double)bytes / seconds / 1e9, processors);
}

void wfs_traffic_add(wfs_traffic *sum, const wfs_traffic *more)
{
    sum->staged += more->staged;
    sum->mapped += more->mapped;
    sum->kernel += more->kernel;
    sum->direct += more->direct;
}
