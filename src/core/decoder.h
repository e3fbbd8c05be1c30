/* How bytes that are not a plain copy of the file are made from it.
 *
 * A decoder is plain data without pointers, so that a layout can be sent to a worker process. */
#pragma once

#include <stdint.h>

#include "core/source.h"

typedef struct wfs_decoder {
    uint64_t file_offset; /* where the stored bytes start */
    uint32_t swap;        /* the size of the big-endian words to reverse */
} wfs_decoder;

/* Fills TO with LENGTH bytes from OFFSET in the decoder's output. Safe from several threads. */
int wfs_decoder_read(const wfs_decoder *decoder, wfs_source *source, uint64_t offset, void *to,
                     size_t length, wfs_error *error);
