/* How bytes that are not a plain copy of the file are made from it. decoder.h does the work.
 *
 * A decoder is a tagged union: it reads stored elements, or does an operation on operands, which
 * are decoders in turn. Then these stages run in this order, and each is optional: swap, change
 * signs, widen.
 *
 * A decoder is its bytes. It has no pointers and no padding, and whatever its kind leaves unused of
 * the union is zero. Those bytes are what is sent to a service, and what tells two resident copies
 * apart, so neither has a list of members that could miss one. Start every decoder with one of the
 * two constructors, which see to the zeros. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "decode/dtype.h"
#include "decode/extent_type.h"
#include "decode/ops/list.h"

/* Of operations on the results of others. */
#define WFS_MAX_OPERATIONS 16
/* In all the operations that make one result, but for those that must be stored. */
#define WFS_MAX_OPERANDS 1024

#define WFS_OP_NUMBER(KIND, name, parameters) WFS_OP_##KIND,
typedef enum wfs_decoder_kind {
    WFS_STORED,
    WFS_OPERATIONS(WFS_OP_NUMBER) WFS_DECODER_KINDS
} wfs_decoder_kind;
#undef WFS_OP_NUMBER

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

/* Counted after dimensions of 1 are dropped and neighbours that lie in order are merged. */
#define WFS_MAX_STRIDED_RANK 8

/* Where the elements lie, slowest dimension first. Strides count elements. */
typedef struct wfs_strides {
    uint64_t rank; /* 0 if they lie in row-major order */
    uint64_t counts[WFS_MAX_STRIDED_RANK];
    uint64_t steps[WFS_MAX_STRIDED_RANK];
} wfs_strides;

typedef struct wfs_stored {
    wfs_extent extent;
    uint64_t start; /* of the first element, in the extent */
    wfs_strides strides;
} wfs_stored;

#define WFS_OP_MEMBER(KIND, name, parameters) parameters name;
typedef struct wfs_computed {
    uint64_t size; /* of its result, before any widening */
    uint64_t first_operand;
    uint64_t operand_count;
    union {
        WFS_OPERATIONS(WFS_OP_MEMBER)
    };
} wfs_computed;
#undef WFS_OP_MEMBER

typedef enum wfs_stage {
    WFS_STAGE_CONJUGATE = 1,
    WFS_STAGE_NEGATE = 2,
    WFS_STAGE_WIDEN = 4, /* to float32 */
    WFS_ALL_STAGES = 7,
} wfs_stage;

typedef struct wfs_decoder {
    uint64_t kind;  /* a wfs_decoder_kind */
    uint32_t unit;  /* bytes in an element, or in a block of them */
    uint16_t dtype; /* a wfs_dtype */
    uint8_t word;   /* the size of the big-endian words to reverse, or 0 */
    uint8_t stages; /* wfs_stage flags */
    union {
        wfs_stored stored;
        wfs_computed operation; /* for every other kind */
    };
} wfs_decoder;

/* The first SIZE bytes that a decoder gives. */
typedef struct wfs_operand {
    wfs_decoder decoder;
    uint64_t source;
    uint64_t size;
    union {
        uint64_t at; /* for WFS_OP_ASSEMBLE: the place of its first byte, and next of the others */
        double weight; /* for WFS_OP_AVERAGE */
    };
    wfs_strides place;
} wfs_operand;

#pragma GCC diagnostic pop

/* A decoder with no stages, for the elements of DTYPE in EXTENT. */
wfs_decoder wfs_decoder_new(wfs_extent extent, wfs_dtype dtype);
/* One whose result is SIZE bytes of DTYPE. The caller gives it its operands and parameters. */
wfs_decoder wfs_decoder_of_operation(wfs_decoder_kind kind, wfs_dtype dtype, uint64_t size);

static inline bool wfs_decoder_has_operands(const wfs_decoder *decoder)
{
    return decoder->kind != WFS_STORED;
}

static inline bool wfs_decoder_is_strided(const wfs_decoder *decoder)
{
    return decoder->kind == WFS_STORED && decoder->stored.strides.rank;
}

static inline bool wfs_decoder_widens(const wfs_decoder *decoder)
{
    return decoder->stages & WFS_STAGE_WIDEN;
}

static inline bool wfs_decoder_has_stages(const wfs_decoder *decoder)
{
    return decoder->word || decoder->stages;
}

/* Whether it computes float32, and rounds those to its dtype itself, while they are in the cache.
 */
static inline bool wfs_decoder_narrows(const wfs_decoder *decoder)
{
    if (decoder->kind == WFS_OP_AVERAGE)
        return decoder->dtype != WFS_DTYPE_F64;
    return decoder->kind == WFS_OP_SCALE || decoder->kind == WFS_OP_MERGE;
}

/* Whether some elements of an operation's result take about as much of operand WHICH. Any
 * other may be read many times over, so it must not have such operands in turn. */
static inline bool wfs_operand_is_in_step(const wfs_decoder *decoder, size_t which)
{
    if (decoder->kind == WFS_OP_MERGE)
        return which == WFS_MERGE_WEIGHTS;
    return decoder->kind == WFS_OP_CAST || decoder->kind == WFS_OP_AVERAGE ||
           decoder->kind == WFS_OP_DIFFERENCE;
}

bool wfs_decoder_is_plain(const wfs_decoder *decoder);
/* Whether it gives bytes of a packed file's original, as they are there. */
bool wfs_decoder_only_unpacks(const wfs_decoder *decoder);
/* Where in that original the first byte of such a decoder lies, and the original's size. */
uint64_t wfs_decoder_original_offset(const wfs_decoder *decoder);
uint64_t wfs_decoder_original_size(const wfs_decoder *decoder);

/* Drops dimensions of 1 and merges neighbours that lie in order. False if too many are left. */
bool wfs_strides_merge(wfs_strides *merged, const uint64_t *shape, const uint64_t *strides,
                       size_t rank);
/* The same, for a decoder of stored elements. */
bool wfs_decoder_set_strides(wfs_decoder *decoder, const uint64_t *shape, const uint64_t *strides,
                             size_t rank);
/* Has an operation give as many elements as before, of DTYPE. False if their size overflows. */
bool wfs_decoder_set_result(wfs_decoder *decoder, wfs_dtype dtype);

/* Takes the widening off an operand of floats, for one who does that a stretch at a time. Returns
 * the dtype that it gives then, which is F32 if it is left as it is. */
wfs_dtype wfs_operand_defer_widening(wfs_operand *operand);
