#include "core/layout.h"

#include "base/size.h"

/* How far back to look for a source that is already listed. Ranges come shard by shard, and listing
 * one twice is harmless, whereas a full search would be quadratic. */
#define SOURCE_SEARCH 64

/* Sources past this many are opened for each read instead, to stay within `ulimit -n 256`. */
#define MAX_HELD 64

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
    *layout = (wfs_layout){0};
}

void wfs_layout_set_header(wfs_layout *layout, char *header, size_t length)
{
    layout->header = header;
    layout->header_length = length;
    layout->length = length;
}

static bool list_source(wfs_layout *layout, wfs_source *source, uint32_t *index)
{
    for (size_t back = 1; back <= wfs_min(layout->source_count, SOURCE_SEARCH); back++) {
        *index = (uint32_t)(layout->source_count - back);
        if (layout->sources[*index] == source)
            return true;
    }
    *index = (uint32_t)layout->source_count;
    return WFS_APPEND(layout->sources, layout->source_count, wfs_source_ref(source));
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
        if (!list_source(layout, source, &range.source) ||
            (decoder && !WFS_APPEND(layout->decoders, layout->decoder_count, *decoder)) ||
            !(extend_last(layout, &range) ||
              WFS_APPEND(layout->ranges, layout->range_count, range)))
            return wfs_fail_memory(error);
    }
    layout->length = offset + length;
    return 0;
}

int wfs_layout_hold(wfs_layout *layout, wfs_error *error)
{
    for (; layout->held_count < wfs_min(layout->source_count, MAX_HELD); layout->held_count++)
        WFS_TRY(wfs_source_hold(layout->sources[layout->held_count], error));
    return 0;
}

size_t wfs_layout_seek(const wfs_layout *layout, uint64_t offset)
{
    const wfs_range *ranges = layout->ranges;
    return WFS_BISECT(i, layout->range_count, ranges[i].offset + ranges[i].length > offset);
}
