/* The element types of tensors: those of safetensors, then C128, then ggml's block types. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Name, elements in a block, bytes in a block. */
#define WFS_DTYPES(X)                                                                              \
    X(F4, 2, 1)                                                                                    \
    X(F6_E2M3, 4, 3)                                                                               \
    X(F6_E3M2, 4, 3)                                                                               \
    X(BOOL, 1, 1)                                                                                  \
    X(U8, 1, 1)                                                                                    \
    X(I8, 1, 1)                                                                                    \
    X(F8_E5M2, 1, 1)                                                                               \
    X(F8_E4M3, 1, 1)                                                                               \
    X(F8_E8M0, 1, 1)                                                                               \
    X(F8_E4M3FNUZ, 1, 1)                                                                           \
    X(F8_E5M2FNUZ, 1, 1)                                                                           \
    X(I16, 1, 2)                                                                                   \
    X(U16, 1, 2)                                                                                   \
    X(F16, 1, 2)                                                                                   \
    X(BF16, 1, 2)                                                                                  \
    X(I32, 1, 4)                                                                                   \
    X(U32, 1, 4)                                                                                   \
    X(F32, 1, 4)                                                                                   \
    X(C64, 1, 8)                                                                                   \
    X(F64, 1, 8)                                                                                   \
    X(I64, 1, 8)                                                                                   \
    X(U64, 1, 8)                                                                                   \
    X(C128, 1, 16)                                                                                 \
    X(Q4_0, 32, 18)                                                                                \
    X(Q4_1, 32, 20)                                                                                \
    X(Q5_0, 32, 22)                                                                                \
    X(Q5_1, 32, 24)                                                                                \
    X(Q8_0, 32, 34)                                                                                \
    X(Q8_1, 32, 36)                                                                                \
    X(Q2_K, 256, 84)                                                                               \
    X(Q3_K, 256, 110)                                                                              \
    X(Q4_K, 256, 144)                                                                              \
    X(Q5_K, 256, 176)                                                                              \
    X(Q6_K, 256, 210)                                                                              \
    X(Q8_K, 256, 292)                                                                              \
    X(IQ2_XXS, 256, 66)                                                                            \
    X(IQ2_XS, 256, 74)                                                                             \
    X(IQ3_XXS, 256, 98)                                                                            \
    X(IQ1_S, 256, 50)                                                                              \
    X(IQ4_NL, 32, 18)                                                                              \
    X(IQ3_S, 256, 110)                                                                             \
    X(IQ2_S, 256, 82)                                                                              \
    X(IQ4_XS, 256, 136)                                                                            \
    X(IQ1_M, 256, 56)                                                                              \
    X(TQ1_0, 256, 54)                                                                              \
    X(TQ2_0, 256, 66)                                                                              \
    X(MXFP4, 32, 17)                                                                               \
    X(NVFP4, 64, 36)                                                                               \
    X(Q1_0, 128, 18)                                                                               \
    X(Q2_0, 64, 18)

typedef enum wfs_dtype {
    WFS_DTYPE_UNKNOWN, /* raw bytes under whatever name the file gave */
#define WFS_DTYPE_ID(name, elements, bytes) WFS_DTYPE_##name,
    WFS_DTYPES(WFS_DTYPE_ID)
#undef WFS_DTYPE_ID
    WFS_DTYPE_COUNT
} wfs_dtype;

typedef struct wfs_dtype_info {
    const char *name;
    uint32_t block_elements;
    uint32_t block_bytes;
} wfs_dtype_info;

const wfs_dtype_info *wfs_dtype_describe(wfs_dtype dtype);
wfs_dtype wfs_dtype_find(const char *name, size_t length);
bool wfs_dtype_in_safetensors(wfs_dtype dtype);
bool wfs_dtype_is_complex(wfs_dtype dtype);
/* The size of an element, or 1 for a type that packs several into a block. */
uint32_t wfs_dtype_alignment(wfs_dtype dtype);

/* The product of SHAPE. False if that, with zeros counted as ones, would pass INT64_MAX. */
bool wfs_shape_elements(const uint64_t *shape, size_t rank, uint64_t *elements);
/* The strides, in elements, of SHAPE in row-major order, or in Fortran's. Its product is known not
 * to overflow. */
void wfs_shape_strides(const uint64_t *shape, size_t rank, bool fortran_order, uint64_t *strides);
/* 0, -EOVERFLOW, or -EINVAL if the elements do not fill whole blocks. */
int wfs_dtype_size(wfs_dtype dtype, const uint64_t *shape, size_t rank, uint64_t *size);
