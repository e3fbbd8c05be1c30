/* Tells sources which of their bytes a read is going to need, so that a remote one fetches ahead.
 *
 * Nothing is announced that will not be read. Where that cannot be told, as for a part of a
 * quantised tensor, the bytes are fetched as they are read. Every source has to be held. */
#pragma once

#include "decode/decoder.h"

/* Joins neighbouring bytes into one announcement. Zero is empty, and clearing makes the last. */
typedef struct wfs_joined_bytes {
    wfs_source *source;
    uint64_t start;
    uint64_t end;
} wfs_joined_bytes;

void wfs_joined_bytes_clear(wfs_joined_bytes *joined);
void wfs_announce_bytes(wfs_joined_bytes *joined, wfs_source *source, uint64_t offset,
                        uint64_t length);
/* For LENGTH bytes from OFFSET in the decoder's output. It may read a packed file's table. Operands
 * in a source past the count in INPUTS are left out. */
int wfs_announce_decoded(wfs_joined_bytes *joined, const wfs_decoder *decoder,
                         const wfs_inputs *inputs, wfs_source *source, uint64_t offset,
                         uint64_t length, wfs_error *error);
