/* How bytes that are not a plain copy of the file are made from it.
 *
 * The stages run in this order, and each is optional: inflate, gather, swap, change signs, widen.
 * A decoder is plain data without pointers, so that a layout can be sent to another process. */
#pragma once

#include <stdint.h>

#include "core/dtype.h"
#include "core/source.h"

/* Counted after dimensions of 1 are dropped and neighbours that lie in order are merged. */
#define WFS_MAX_STRIDED_RANK 8

/* Deflate's own ceiling: 258 bytes from two bits. An extent that claims more is lying. */
#define WFS_MAX_EXPANSION 1032

/* Bytes in a file, stored as they are or as one raw deflate stream. */
typedef struct wfs_extent {
    uint64_t file_offset;
    uint64_t size;          /* once inflated */
    uint64_t deflated_size; /* 0 if stored */
    uint64_t crc;           /* of the inflated bytes; 0 if unknown */
} wfs_extent;

/* Where the elements lie, slowest dimension first. Strides count elements. */
typedef struct wfs_strides {
    uint64_t rank; /* 0 if they lie in row-major order */
    uint64_t counts[WFS_MAX_STRIDED_RANK];
    uint64_t steps[WFS_MAX_STRIDED_RANK];
} wfs_strides;

typedef struct wfs_decoder {
    wfs_extent extent;
    uint64_t start; /* of the first element, in the extent */
    wfs_strides strides;
    uint32_t unit;  /* bytes in an element, or in a block of them */
    uint16_t dtype; /* a wfs_dtype */
    uint8_t word;   /* the size of the big-endian words to reverse, or 0 */
    bool conjugate : 1;
    bool negate : 1;
    bool widen : 1; /* to float32 */
} wfs_decoder;

/* A decoder with no stages, for the elements of DTYPE in EXTENT. */
wfs_decoder wfs_decoder_new(wfs_extent extent, wfs_dtype dtype);
bool wfs_decoder_is_plain(const wfs_decoder *decoder);
/* False if more than WFS_MAX_STRIDED_RANK dimensions are left. */
bool wfs_decoder_set_strides(wfs_decoder *decoder, const uint64_t *shape, const uint64_t *strides,
                             size_t rank);
/* Each is false if that cannot be done to the decoder's dtype. */
bool wfs_decoder_set_big_endian(wfs_decoder *decoder);
bool wfs_decoder_set_signs(wfs_decoder *decoder, bool conjugate, bool negate);

/* Whether `widen` may be set for DTYPE. */
bool wfs_dtype_widens(wfs_dtype dtype);

/* Whether a decoder from anywhere can safely give LENGTH bytes at FROM, out of FILE_SIZE. */
bool wfs_decoder_is_sound(const wfs_decoder *decoder, uint64_t file_size, uint64_t from,
                          uint64_t length);

/* Fills TO with LENGTH bytes from OFFSET in the decoder's output. Safe from several threads. */
int wfs_decoder_read(const wfs_decoder *decoder, wfs_source *source, uint64_t offset, void *to,
                     size_t length, wfs_error *error);
