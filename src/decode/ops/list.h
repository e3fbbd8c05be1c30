/* The operations that make bytes from the results of other decoders, and what each must be told.
 *
 * A new operation is a row of WFS_OPERATIONS, with the struct of its parameters, and a file that
 * defines its wfs_NAME_rules (operation.h). Its number, its member of the decoder's union, its form
 * on a socket and its part in the identity of a resident copy all follow from the row.
 *
 * Parameters are compared and sent as their bytes. So they hold integers and floats, but no pointer
 * and no bool, and the compiler refuses any padding. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* X(KIND, NAME, parameters) */
#define WFS_OPERATIONS(X)                                                                          \
    X(ASSEMBLE, assemble, wfs_assembly)                                                            \
    X(CAST, cast, wfs_cast)                                                                        \
    X(SCALE, scale, wfs_scaling)                                                                   \
    X(AVERAGE, average, wfs_averaging)                                                             \
    X(MERGE, merge, wfs_merging)                                                                   \
    X(DIFFERENCE, difference, wfs_segment_blocks)

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

/* Each operand says itself where it lies in the result. */
typedef struct wfs_assembly {
} wfs_assembly;

/* The one operand is rounded to the decoder's dtype. */
typedef struct wfs_cast {
    uint16_t from; /* the operand's wfs_dtype: F32 or F64 */
} wfs_cast;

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

/* The result is a run of matrices, cut into blocks that share a scale. */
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

#define WFS_MAX_AVERAGED 256

/* Each operand has its weight. They give float32, or float64 if the decoder does. */
typedef struct wfs_averaging {
} wfs_averaging;

/* The operands of WFS_OP_MERGE, which all give float32. */
enum {
    WFS_MERGE_WEIGHTS, /* rows by columns */
    WFS_MERGE_LEFT,    /* rows by rank */
    WFS_MERGE_RIGHT,   /* rank by columns */
    WFS_MERGE_OPERANDS,
};

/* Elements of the right factor, which each read holds whole. */
#define WFS_MAX_FACTOR 16777216

/* The result is the weights plus `scale` times the product of the factors. */
typedef struct wfs_merging {
    uint64_t rows;
    uint64_t columns;
    uint64_t rank;
    float scale;
    uint16_t is_transposed; /* each factor is stored so */
    uint16_t rounding; /* the wfs_dtype that the scaled product is rounded to, before the sum */
} wfs_merging;

/* The operands of WFS_OP_DIFFERENCE, of which the last may be missing. */
enum {
    WFS_DIFFERENCE_FILE, /* all of it, as it is stored */
    WFS_DIFFERENCE_BASE,
    WFS_DIFFERENCE_OPERANDS,
};

/* Where a difference has the blocks of one segment. */
typedef struct wfs_segment_blocks {
    uint64_t table; /* the offset of the first one's entry */
    uint64_t salt;  /* as if that were block 0 */
    uint64_t first_block;
} wfs_segment_blocks;

#pragma GCC diagnostic pop

static inline bool wfs_merging_is_within_limits(const wfs_merging *merging)
{
    return merging->rank && merging->columns && merging->rank <= WFS_MAX_FACTOR / merging->columns;
}
