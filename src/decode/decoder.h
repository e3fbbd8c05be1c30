/* How bytes that are not a plain copy of the file are made from it.
 *
 * A decoder reads an extent, or does an operation on operands, which are decoders in turn. Then
 * these stages run in this order, and each is optional: gather, swap, change signs, widen.
 * A decoder is plain data without pointers, so that a layout can be sent to another process. */
#pragma once

#include <stdint.h>

#include "decode/dtype.h"
#include "decode/extent.h"

/* Counted after dimensions of 1 are dropped and neighbours that lie in order are merged. */
#define WFS_MAX_STRIDED_RANK 8

/* Where the elements lie, slowest dimension first. Strides count elements. */
typedef struct wfs_strides {
    uint64_t rank; /* 0 if they lie in row-major order */
    uint64_t counts[WFS_MAX_STRIDED_RANK];
    uint64_t steps[WFS_MAX_STRIDED_RANK];
} wfs_strides;

typedef enum wfs_decoder_op {
    WFS_OP_NONE,
    WFS_OP_ASSEMBLE,     /* each operand has a place in the result */
    WFS_OP_CAST,         /* one operand of float32, to the decoder's dtype */
    WFS_OP_CAST_DOUBLES, /* the same of float64 */
    WFS_OP_SCALE,        /* by way of float32; no operand has this in it again */
} wfs_decoder_op;

/* Of operations on the results of others. */
#define WFS_MAX_OPERATIONS 16
/* Scales in one row. */
#define WFS_MAX_GROUPS 1048576

/* The operands of WFS_OP_SCALE, of which the last two may be missing. */
enum {
    WFS_SCALE_VALUES,
    WFS_SCALE_SCALES, /* float32: a row for each block of rows */
    WFS_SCALE_ADJUSTMENT,
    WFS_SCALE_GROUPS, /* int32: which scale each column takes, where it is not that of its block */
    WFS_MAX_SCALE_OPERANDS,
};

typedef enum wfs_packing {
    WFS_PACKED_NOT,            /* float32 */
    WFS_PACKED_ALONG,          /* a stream of unsigned fields, lowest bits first */
    WFS_PACKED_AWQ,            /* each word has a field of 4 bits for each of eight rows */
    WFS_PACKED_FP4_ACROSS,     /* each byte has an E2M1 for each of two rows */
    WFS_PACKED_FP4_HIGH_FIRST, /* each byte has two E2M1 of a row, the first in its high bits */
} wfs_packing;

typedef enum wfs_adjustment {
    WFS_ADJUST_NOTHING,
    /* Zero points, before the product: words as WFS_PACKED_AWQ has, in the order of the values'. */
    WFS_ADJUST_SUBTRACT,
    WFS_ADJUST_SUBTRACT_NEXT, /* each stored less one */
    WFS_ADJUST_ADD,           /* biases, after the product: laid out as the scales */
    WFS_ADJUST_MULTIPLY,      /* one float32, which each scale is multiplied by first */
    WFS_ADJUST_DIVIDE,
} wfs_adjustment;

/* The result is a run of matrices, cut into blocks that share a scale. It has no padding. */
typedef struct wfs_scaling {
    uint64_t rows;
    uint64_t columns;
    uint64_t block_rows;
    uint64_t block_columns;
    uint8_t packing;    /* a wfs_packing */
    uint8_t bits;       /* of a field */
    uint8_t adjustment; /* a wfs_adjustment */
    uint8_t has_groups;
    uint16_t rounding;     /* the wfs_dtype that each product and sum is rounded to */
    uint16_t spare_scales; /* after those of each row, for no values */
} wfs_scaling;

typedef struct wfs_decoder {
    wfs_extent extent; /* with an operation, just the size of its result */
    uint64_t start;    /* of the first element, in the extent */
    wfs_strides strides;
    uint32_t unit;  /* bytes in an element, or in a block of them */
    uint16_t dtype; /* a wfs_dtype */
    uint8_t word;   /* the size of the big-endian words to reverse, or 0 */
    bool conjugate : 1;
    bool negate : 1;
    bool widen : 1;     /* to float32 */
    uint32_t operation; /* a wfs_decoder_op */
    uint32_t first_operand;
    uint64_t operand_count;
    wfs_scaling scaling;
} wfs_decoder;

/* The first SIZE bytes that a decoder gives. */
typedef struct wfs_operand {
    wfs_decoder decoder;
    uint64_t source;
    uint64_t size;
    uint64_t at; /* for WFS_OP_ASSEMBLE: the place of its first byte, and of the others, in bytes */
    wfs_strides place;
} wfs_operand;

/* What the numbers of sources and operands refer to. */
typedef struct wfs_inputs {
    wfs_source *const *sources;
    size_t source_count;
    const wfs_operand *operands;
    size_t operand_count;
    struct wfs_unpacker *unpacker; /* one thread's; may be NULL */
} wfs_inputs;

/* Drops dimensions of 1 and merges neighbours that lie in order. False if too many are left. */
bool wfs_strides_merge(wfs_strides *merged, const uint64_t *shape, const uint64_t *strides,
                       size_t rank);

/* A decoder with no stages, for the elements of DTYPE in EXTENT. */
wfs_decoder wfs_decoder_new(wfs_extent extent, wfs_dtype dtype);
bool wfs_decoder_is_plain(const wfs_decoder *decoder);
/* Whether it gives bytes of a packed file's original, as they are there. */
bool wfs_decoder_only_unpacks(const wfs_decoder *decoder);
/* Where in that original the first byte of such a decoder lies, and the original's size. */
uint64_t wfs_decoder_original_offset(const wfs_decoder *decoder);
uint64_t wfs_decoder_original_size(const wfs_decoder *decoder);
/* False if more than WFS_MAX_STRIDED_RANK dimensions are left. */
bool wfs_decoder_set_strides(wfs_decoder *decoder, const uint64_t *shape, const uint64_t *strides,
                             size_t rank);
/* Each is false if that cannot be done to the decoder's dtype. */
bool wfs_decoder_set_big_endian(wfs_decoder *decoder);
bool wfs_decoder_set_signs(wfs_decoder *decoder, bool conjugate, bool negate);

/* Whether `widen` may be set for DTYPE. */
bool wfs_dtype_widens(wfs_dtype dtype);

/* Whether a decoder from anywhere can safely give LENGTH bytes at FROM, out of source number
 * SOURCE, if the operands are sound. */
bool wfs_decoder_is_sound(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t source,
                          uint64_t from, uint64_t length);
bool wfs_operands_are_sound(const wfs_inputs *inputs);

/* Fills TO with LENGTH bytes from OFFSET in the decoder's output. Safe from several threads. INPUTS
 * may be NULL for a decoder without an operation. */
int wfs_decoder_read(const wfs_decoder *decoder, const wfs_inputs *inputs, wfs_source *source,
                     uint64_t offset, void *to, size_t length, wfs_error *error);
/* Takes the widening off an operand of floats, for one who does that a stretch at a time. Returns
 * the dtype that it gives then, which is F32 if it is left as it is. */
wfs_dtype wfs_operand_defer_widening(wfs_operand *operand);
int wfs_operand_read(const wfs_operand *operand, const wfs_inputs *inputs, uint64_t offset,
                     void *to, size_t length, wfs_error *error);
