/* Every `quant_method` that is known, with every setting that it may have. A setting that is not
 * listed is not understood, and nor is a layer that it describes. */
#pragma once

#include "format/derived/config.h"

/* What a layer's values are, as far as settings can tell. */
typedef enum wfs_kind {
    WFS_KIND_FP8 = 1 << 0,
    WFS_KIND_TILED_MXFP8 = 1 << 1,
    WFS_KIND_MXFP4 = 1 << 2,
    WFS_KIND_NVFP4 = 1 << 3,
    WFS_KIND_GPTQ = 1 << 4,
    WFS_KIND_AWQ = 1 << 5,
    WFS_KIND_MLX = 1 << 6,
    WFS_KIND_OTHER = 1 << 7,
} wfs_kind;

/* How GPTQ's zero points are stored. */
typedef enum wfs_zeros {
    WFS_ZEROS_LESS_ONE = 1 << 0,
    WFS_ZEROS_AS_THEY_ARE = 1 << 1,
    WFS_ZEROS_BY_BACKEND = 1 << 2, /* unknown, unless another setting tells */
} wfs_zeros;

/* Values that share a scale. UINT64_MAX stands for a whole row. */
typedef struct wfs_block {
    uint64_t rows;
    uint64_t columns;
} wfs_block;

#define WFS_MAX_BLOCKS 16

/* What one section says. Its exceptions for single layers add to each set, and a set that is empty
 * leaves the matter open. */
typedef struct wfs_claims {
    const char *place;
    const char *method;
    unsigned kinds;
    unsigned doubted_kinds; /* that something else which it describes would be mistaken for */
    unsigned bits;          /* has a bit for each number */
    unsigned zeros;
    wfs_block blocks[WFS_MAX_BLOCKS];
    size_t block_count;
    bool lists_blocks; /* so there are no others, even if it lists none */
    bool is_asymmetric;
    bool reorders_columns;
    bool is_dense; /* the weights are stored as floats, whatever lies beside them */
} wfs_claims;

typedef struct wfs_setting {
    const char *keys;   /* for wfs_is_among. NULL in the last, whose `inner` goes on with more. */
    const char *values; /* those allowed, likewise. Without them and `inner`, anything is. */
    /* Takes note of the value, and is false if that is not understood. May be NULL. */
    bool (*note)(wfs_claims *claims, const json_t *value);
    const struct wfs_setting *inner; /* for an object, or for each of a list of them */
} wfs_setting;

typedef struct wfs_method {
    const char *name;
    const char *other_names;
    const wfs_setting *settings;
} wfs_method;

/* NULL if it is not known. */
const wfs_method *wfs_method_find(const char *name);
