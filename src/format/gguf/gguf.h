/* What the two halves of the GGUF reader share: the header's fields, and its metadata. */
#pragma once

#include "format/builder.h"
#include "format/gguf/types.h"
#include "format/io/stream.h"

#define WFS_GGUF_UNSET UINT64_MAX

typedef struct wfs_gguf {
    wfs_builder *builder;
    wfs_stream stream;
    bool big_endian;
    uint64_t values; /* read so far, in arrays too */
    uint64_t float_bytes;
    /* The metadata that bear on reading, or WFS_GGUF_UNSET. */
    uint64_t alignment;
    uint64_t split_number;
    uint64_t split_count;
    uint64_t split_tensors;
    wfs_text string; /* scratch */
} wfs_gguf;

int wfs_gguf_number(wfs_gguf *gguf, size_t size, uint64_t *number, wfs_error *error);
/* Replaces the contents of TO with a string of at most LIMIT bytes. */
int wfs_gguf_string(wfs_gguf *gguf, uint64_t limit, wfs_text *to, wfs_error *error);
/* Reads COUNT pairs, and gives them to the builder as JSON. */
int wfs_gguf_metadata(wfs_gguf *gguf, uint64_t count, wfs_error *error);
