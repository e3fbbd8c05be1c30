/* The numbers by which GGUF knows the types of tensors and of values. */
#pragma once

#include <string.h>

#include "decode/dtype.h"

#define WFS_GGUF_MAGIC "GGUF"
#define WFS_GGUF_USUAL_ALIGNMENT 32
/* Before the number of a type that we have no dtype for. */
#define WFS_GGUF_UNKNOWN_TYPE "GGML_TYPE_"

typedef enum wfs_gguf_type {
    WFS_GGUF_U8,
    WFS_GGUF_I8,
    WFS_GGUF_U16,
    WFS_GGUF_I16,
    WFS_GGUF_U32,
    WFS_GGUF_I32,
    WFS_GGUF_F32,
    WFS_GGUF_BOOL,
    WFS_GGUF_STRING,
    WFS_GGUF_ARRAY,
    WFS_GGUF_U64,
    WFS_GGUF_I64,
    WFS_GGUF_F64,
    WFS_GGUF_TYPES,
} wfs_gguf_type;

/* The least that a value takes in the file. */
static const uint8_t wfs_gguf_sizes[WFS_GGUF_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

static inline bool wfs_gguf_is_signed(wfs_gguf_type type)
{
    return type == WFS_GGUF_I8 || type == WFS_GGUF_I16 || type == WFS_GGUF_I32 ||
           type == WFS_GGUF_I64;
}

static const uint8_t wfs_ggml_types[] = {
    [0] = WFS_DTYPE_F32,     [1] = WFS_DTYPE_F16,      [2] = WFS_DTYPE_Q4_0,
    [3] = WFS_DTYPE_Q4_1,    [6] = WFS_DTYPE_Q5_0,     [7] = WFS_DTYPE_Q5_1,
    [8] = WFS_DTYPE_Q8_0,    [9] = WFS_DTYPE_Q8_1,     [10] = WFS_DTYPE_Q2_K,
    [11] = WFS_DTYPE_Q3_K,   [12] = WFS_DTYPE_Q4_K,    [13] = WFS_DTYPE_Q5_K,
    [14] = WFS_DTYPE_Q6_K,   [15] = WFS_DTYPE_Q8_K,    [16] = WFS_DTYPE_IQ2_XXS,
    [17] = WFS_DTYPE_IQ2_XS, [18] = WFS_DTYPE_IQ3_XXS, [19] = WFS_DTYPE_IQ1_S,
    [20] = WFS_DTYPE_IQ4_NL, [21] = WFS_DTYPE_IQ3_S,   [22] = WFS_DTYPE_IQ2_S,
    [23] = WFS_DTYPE_IQ4_XS, [24] = WFS_DTYPE_I8,      [25] = WFS_DTYPE_I16,
    [26] = WFS_DTYPE_I32,    [27] = WFS_DTYPE_I64,     [28] = WFS_DTYPE_F64,
    [29] = WFS_DTYPE_IQ1_M,  [30] = WFS_DTYPE_BF16,    [34] = WFS_DTYPE_TQ1_0,
    [35] = WFS_DTYPE_TQ2_0,  [39] = WFS_DTYPE_MXFP4,   [40] = WFS_DTYPE_NVFP4,
    [41] = WFS_DTYPE_Q1_0,   [42] = WFS_DTYPE_Q2_0,
};

/* The keys that describe one split, and not the model. */
static inline bool wfs_gguf_is_split_key(const char *key)
{
    return !strcmp(key, "split.no") || !strcmp(key, "split.count") ||
           !strcmp(key, "split.tensors.count");
}
