/* Reads a source in small pieces at any position, without a system call for each. */
#pragma once

#include "base/size.h"
#include "decode/extent.h"

/* A stretch of an extent, such as a file inside a file. */
typedef struct wfs_region {
    wfs_extent extent;
    uint64_t start;
    uint64_t size;
} wfs_region;

static inline wfs_region wfs_region_of(wfs_extent extent)
{
    return (wfs_region){extent, 0, extent.size};
}

static inline wfs_region wfs_region_of_file(const wfs_source *source)
{
    return wfs_region_of((wfs_extent){.size = wfs_source_size(source)});
}

typedef struct wfs_window {
    uint64_t start;
    size_t length;
    char *bytes;
} wfs_window;

/* Borrows the source. Set `source` and `window_size`, and leave the rest zero. */
typedef struct wfs_stream {
    wfs_source *source;
    size_t window_size;
    uint64_t at;
    wfs_window windows[2]; /* the newest first: a zip is read at its directory and at its members */
} wfs_stream;

void wfs_stream_clear(wfs_stream *stream);
/* Reads LENGTH bytes at `at` and moves past them. The caller has checked that they are there. */
int wfs_stream_read(wfs_stream *stream, void *to, size_t length, wfs_error *error);

static inline uint64_t wfs_stream_left(const wfs_stream *stream)
{
    return wfs_sub_sat(wfs_source_size(stream->source), stream->at);
}

/* The unsigned number in SIZE bytes, at most 8. */
static inline uint64_t wfs_number_at(const void *bytes, size_t size, bool big_endian)
{
    uint64_t number = 0;
    for (size_t i = 0; i < size; i++)
        number = number << 8 | ((const uint8_t *)bytes)[big_endian ? i : size - 1 - i];
    return number;
}
