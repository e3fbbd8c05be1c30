#include "decode/widen.h"

#include <math.h>

#include "decode/quant/by_hand.h"
#include "decode/quant/lattices.h"

#define RUN(name)                                                                                  \
    INLINE void name(const uint8_t *restrict from, wfs_float *restrict to, size_t count)

RUN(run_BF16)
{
    for (size_t i = 0; i < count; i++) {
        uint16_t top;
        memcpy(&top, from + 2 * i, sizeof(top));
        to[i] = from_bits((uint32_t)top << 16);
    }
}

/* A NaN comes out quiet, as it does of the processor's own conversion. */
RUN(run_F16)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t half = from[2 * i] | (uint32_t)from[2 * i + 1] << 8;
        to[i] = from_half((half & 0x7fff) > 0x7c00 ? half | 0x200 : half);
    }
}

RUN(run_F4)
{
    for (size_t i = 0; i < count; i++) {
        to[2 * i] = wfs_fp4_values[from[i] & 15];
        to[2 * i + 1] = wfs_fp4_values[from[i] >> 4];
    }
}

INLINE float value_F8_E5M2(uint32_t byte)
{
    return from_half(byte << 8);
}

INLINE float value_F8_E4M3(uint32_t byte)
{
    return (byte & 0x7f) == 0x7f ? from_bits(byte << 24 | 0xc00000) : finite_float8(byte, 3, 7);
}

INLINE float value_F8_E4M3FNUZ(uint32_t byte)
{
    return byte == 0x80 ? NAN : finite_float8(byte, 3, 8);
}

INLINE float value_F8_E5M2FNUZ(uint32_t byte)
{
    return byte == 0x80 ? NAN : finite_float8(byte, 2, 16);
}

INLINE float value_F8_E8M0(uint32_t byte)
{
    if (byte == 0xff)
        return NAN;
    return byte == 0 ? 0x1p-127F : from_bits(byte << 23);
}

/* clang-format off */
#define FLOAT8_TYPES(X) X(F8_E5M2) X(F8_E4M3) X(F8_E4M3FNUZ) X(F8_E5M2FNUZ) X(F8_E8M0)
#define BLOCK_TYPES(X) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K)     \
                       X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(TQ1_0) X(TQ2_0) X(MXFP4) X(NVFP4)          \
                       X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S)
#define ALL_TYPES(X) X(BF16) X(F16) X(F4) FLOAT8_TYPES(X) BLOCK_TYPES(X)
/* clang-format on */

#define RUN_BY_BYTE(name)                                                                          \
    RUN(run_##name)                                                                                \
    {                                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            to[i] = value_##name(from[i]);                                                         \
    }
FLOAT8_TYPES(RUN_BY_BYTE)

#define RUN_BY_BLOCK(name)                                                                         \
    RUN(run_##name)                                                                                \
    {                                                                                              \
        const wfs_dtype_info info = *wfs_dtype_describe(WFS_DTYPE_##name);                         \
        for (size_t i = 0; i < count; i++)                                                         \
            block_##name(from + i * info.block_bytes, to + i * info.block_elements);               \
    }
BLOCK_TYPES(RUN_BY_BLOCK)

/* Returns how many elements it has converted, which is none for most dtypes. */
VECTOR_TARGET INLINE size_t widen_by_hand(wfs_dtype dtype, const uint8_t *restrict from,
                                          wfs_float *restrict to, size_t count)
{
    if (dtype == WFS_DTYPE_F16)
        return widen_halves(from, to, count);
    if (dtype == WFS_DTYPE_F8_E4M3)
        return widen_e4m3(from, to, count);
    return 0;
}

#define COMPILE_TWICE(name)                                                                        \
    static void baseline_##name(const uint8_t *restrict from, wfs_float *restrict to, size_t n)    \
    {                                                                                              \
        run_##name(from, to, n);                                                                   \
    }                                                                                              \
    VECTOR_TARGET static void vector_##name(const uint8_t *restrict from, wfs_float *restrict to,  \
                                            size_t n)                                              \
    {                                                                                              \
        size_t done = widen_by_hand(WFS_DTYPE_##name, from, to, n);                                \
        run_##name(from + done * (WFS_DTYPE_##name == WFS_DTYPE_F16 ? 2 : 1), to + done,           \
                   n - done);                                                                      \
    }
ALL_TYPES(COMPILE_TWICE)

#define LIST(name) [WFS_DTYPE_##name] = {baseline_##name, vector_##name},
static const struct {
    wfs_widener baseline;
    wfs_widener vector;
} wideners[WFS_DTYPE_COUNT] = {ALL_TYPES(LIST)};

wfs_widener wfs_widener_for(wfs_dtype dtype)
{
    return HAS_VECTOR_TARGET ? wideners[dtype].vector : wideners[dtype].baseline;
}

wfs_widener wfs_widener_baseline(wfs_dtype dtype)
{
    return wideners[dtype].baseline;
}

bool wfs_dtype_widens(wfs_dtype dtype)
{
    return wideners[dtype].baseline != NULL;
}
