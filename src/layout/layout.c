#include "layout/layout.h"

#include "base/size.h"
#include "decode/announce.h"
#include <sys/resource.h>

/* Sources that are searched one by one. Most layouts have no more, and so need no table. */
#define FEW_SOURCES 8

/* Sources past this many are opened for each read instead, to stay within `ulimit -n 256`. */
#define MAX_HELD 64
/* Of the limit: a remote source takes up to three, and most are left to the program. */
#define DESCRIPTORS_PER_REMOTE 6

void wfs_layout_clear(wfs_layout *layout)
{
    for (size_t i = 0; i < layout->source_count; i++) {
        if (i < layout->held_count)
            wfs_source_release(layout->sources[i]);
        wfs_source_unref(layout->sources[i]);
    }
    free(layout->header);
    free(layout->ranges);
    free(layout->sources);
    free(layout->decoders);
    free(layout->operands);
    wfs_table_clear(&layout->by_source);
    *layout = (wfs_layout){0};
}

void wfs_layout_set_header(wfs_layout *layout, char *header, size_t length)
{
    layout->header = header;
    layout->header_length = length;
    layout->length = length;
}

/* Links to one file have one stamp. Listing such a source twice is harmless. */
bool wfs_layout_list_source(wfs_layout *layout, wfs_source *source, uint32_t *number)
{
    for (*number = 0; *number < wfs_min(layout->source_count, FEW_SOURCES); ++*number)
        if (layout->sources[*number] == source)
            return true;
    const char *key = (const char *)wfs_source_stamp(source);
    *number = wfs_table_get(&layout->by_source, key, sizeof(wfs_stamp));
    if (*number != WFS_ABSENT && layout->sources[*number] == source)
        return true;
    *number = (uint32_t)layout->source_count;
    return WFS_APPEND(layout->sources, layout->source_count, wfs_source_ref(source)) &&
           (*number < FEW_SOURCES ||
            wfs_table_set(&layout->by_source, key, sizeof(wfs_stamp), *number));
}

wfs_inputs wfs_layout_inputs(const wfs_layout *layout)
{
    return (wfs_inputs){layout->sources, layout->source_count, layout->operands,
                        layout->operand_count};
}

static bool extend_last(wfs_layout *layout, const wfs_range *next)
{
    if (!layout->range_count)
        return false;
    wfs_range *last = &layout->ranges[layout->range_count - 1];
    if (last->decoder != WFS_PLAIN || next->decoder != WFS_PLAIN || last->source != next->source ||
        last->offset + last->length != next->offset || last->from + last->length != next->from)
        return false;
    last->length += next->length;
    return true;
}

bool wfs_layout_append(wfs_layout *layout, const wfs_range *range)
{
    return extend_last(layout, range) || WFS_APPEND(layout->ranges, layout->range_count, *range);
}

int wfs_layout_add(wfs_layout *layout, uint64_t offset, wfs_source *source,
                   const wfs_decoder *decoder, uint64_t from, uint64_t length, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    if (offset < layout->length)
        return wfs_fail(error, EINVAL, "%s: the range at %ju is out of order or overlaps another",
                        path, (uintmax_t)offset);
    if (!wfs_within(offset, length, INT64_MAX))
        return wfs_fail(error, EINVAL, "%s: the range at %ju overflows", path, (uintmax_t)offset);
    if (!decoder && !wfs_within(from, length, wfs_source_size(source)))
        return wfs_fail(error, EINVAL, "%s: %ju bytes at %ju pass the end of the file, at %ju",
                        path, (uintmax_t)length, (uintmax_t)from,
                        (uintmax_t)wfs_source_size(source));
    if (length) {
        wfs_range range = {offset, length, from,
                           .decoder = decoder ? (uint32_t)layout->decoder_count : WFS_PLAIN};
        if (!wfs_layout_list_source(layout, source, &range.source) ||
            (decoder && !WFS_APPEND(layout->decoders, layout->decoder_count, *decoder)) ||
            !wfs_layout_append(layout, &range))
            return wfs_fail_memory(error);
    }
    layout->length = offset + length;
    return 0;
}

/* A remote source fetches ahead only while it is held, which is worth more descriptors. */
static bool may_hold_next(const wfs_layout *layout)
{
    struct rlimit files;
    if (layout->held_count < MAX_HELD)
        return true;
    return wfs_source_has_high_latency(layout->sources[layout->held_count]) &&
           getrlimit(RLIMIT_NOFILE, &files) == 0 &&
           layout->held_count < files.rlim_cur / DESCRIPTORS_PER_REMOTE;
}

int wfs_layout_hold(wfs_layout *layout, wfs_error *error)
{
    for (; layout->held_count < layout->source_count && may_hold_next(layout); layout->held_count++)
        WFS_TRY(wfs_source_hold(layout->sources[layout->held_count], error));
    return 0;
}

int wfs_layout_announce(const wfs_layout *layout, uint64_t offset, uint64_t length,
                        wfs_error *error)
{
    WFS_AUTO(wfs_joined_bytes) joined = {0};
    wfs_inputs held = wfs_layout_inputs(layout);
    held.source_count = layout->held_count;
    for (size_t i = wfs_layout_seek(layout, offset); i < layout->range_count; i++) {
        const wfs_range *range = &layout->ranges[i];
        uint64_t start = wfs_max(offset, range->offset);
        uint64_t end = wfs_min(offset + length, range->offset + range->length);
        if (start >= end)
            break;
        if (range->source >= held.source_count)
            continue;
        wfs_source *source = layout->sources[range->source];
        uint64_t from = range->from + (start - range->offset);
        if (range->decoder == WFS_PLAIN)
            wfs_announce_bytes(&joined, source, from, end - start);
        else
            WFS_TRY(wfs_announce_decoded(&joined, &layout->decoders[range->decoder], &held, source,
                                         from, end - start, error));
    }
    return 0;
}

size_t wfs_layout_seek(const wfs_layout *layout, uint64_t offset)
{
    const wfs_range *ranges = layout->ranges;
    return WFS_BISECT(i, layout->range_count, ranges[i].offset + ranges[i].length > offset);
}
