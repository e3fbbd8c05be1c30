#include "format/pytorch/pickle_input.h"

/* A window grows while the reading is steady, and starts small again after an array. */
#define MIN_WINDOW WFS_KIB
#define MAX_WINDOW (64 * WFS_KIB)

wfs_pickle_input wfs_pickle_input_of(const wfs_builder *builder, const wfs_region *region)
{
    return (wfs_pickle_input){builder, region->extent, region->start, region->start + region->size};
}

wfs_pickle_input wfs_pickle_input_in_memory(const wfs_builder *builder, wfs_slice bytes)
{
    return (wfs_pickle_input){builder, .end = bytes.length, .window = bytes.bytes,
                              .window_end = bytes.length};
}

void wfs_pickle_input_clear(wfs_pickle_input *input)
{
    free(input->buffer);
}

int wfs_pickle_require(const wfs_pickle_input *input, uint64_t length, wfs_error *error)
{
    const wfs_extent *extent = &input->extent;
    if (length <= input->end - input->at)
        return 0;
    if (wfs_extent_is_plain(extent) && extent->size == wfs_source_size(input->builder->source))
        return wfs_builder_truncated(input->builder, input->at + wfs_min(length, INT64_MAX), error);
    return wfs_builder_fail(input->builder, error, "the pickle is truncated");
}

int wfs_pickle_refill(wfs_pickle_input *input, size_t length, wfs_error *error)
{
    WFS_TRY(wfs_pickle_require(input, length, error));
    if (!input->buffer && !(input->buffer = malloc(MAX_WINDOW)))
        return wfs_fail_memory(error);
    uint64_t last =
        input->at > input->window_end + MIN_WINDOW ? 0 : input->window_end - input->window_start;
    size_t size =
        wfs_min(wfs_min(wfs_max(2 * last, MIN_WINDOW), MAX_WINDOW), input->end - input->at);
    input->window = NULL;
    WFS_TRY(wfs_extent_read(&input->extent, input->builder->source, input->at, input->buffer, size,
                            error));
    input->window = input->buffer;
    input->window_start = input->at;
    input->window_end = input->at + size;
    return 0;
}

int wfs_pickle_pass(wfs_pickle_input *input, uint64_t length, void *to, wfs_error *error)
{
    WFS_TRY(wfs_pickle_require(input, length, error));
    if (!to) {
        input->at += length;
        return 0;
    }
    for (size_t done = 0, n; done < length; done += n) {
        const char *bytes;
        n = wfs_min(length - done, MIN_WINDOW);
        WFS_TRY(wfs_pickle_take(input, n, &bytes, error));
        memcpy((char *)to + done, bytes, n);
    }
    return 0;
}
