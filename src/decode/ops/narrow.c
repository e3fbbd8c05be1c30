#include "decode/ops/narrow.h"

#include <math.h>

#include "decode/quant/by_hand.h"

#define INFINITY_BITS 0x7f800000

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

/* The code of a magnitude in a type of FRACTION bits, and at most TOP. An addition rounds those
 * that are subnormal there. */
INLINE uint32_t code_of(uint32_t bits, uint32_t fraction, uint32_t bias, int32_t top)
{
    int32_t size = (int32_t)(bits & INT32_MAX);
    uint32_t shift = 23 - fraction;
    uint32_t anchor = (128 - bias + shift) << 23;
    uint32_t small = bits_of(from_bits((uint32_t)size) + from_bits(anchor)) - anchor;
    uint32_t normal =
        ((uint32_t)size - ((127 - bias) << 23) + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >>
        shift;
    int32_t code = (int32_t)(size < (int32_t)((128 - bias) << 23) ? small : normal);
    return (uint32_t)(code < top ? code : top);
}

INLINE bool is_nan(uint32_t bits)
{
    return (int32_t)(bits & INT32_MAX) > INFINITY_BITS;
}

INLINE uint32_t to_BF16(uint32_t bits)
{
    return is_nan(bits) ? 0xffff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint32_t to_F16(uint32_t bits)
{
    uint32_t payload = is_nan(bits) ? 0x200 | (bits >> 13 & 0x3ff) : 0;
    return (bits >> 16 & 0x8000) | code_of(bits, 10, 15, 0x7c00) | payload;
}

INLINE uint32_t to_F8_E4M3(uint32_t bits)
{
    return (bits >> 24 & 0x80) | code_of(bits, 3, 7, 0x7e) | is_nan(bits);
}

INLINE uint32_t to_F8_E5M2(uint32_t bits)
{
    return (bits >> 24 & 0x80) | code_of(bits, 2, 15, 0x7c) | (is_nan(bits) ? 3 : 0);
}

/* These have no infinity, and NaN in place of a negative zero. */
INLINE uint32_t unsigned_zero(uint32_t bits, uint32_t code)
{
    return code ? (bits >> 24 & 0x80) | code : 0;
}

INLINE uint32_t to_F8_E4M3FNUZ(uint32_t bits)
{
    return unsigned_zero(bits, code_of(bits, 3, 8, 0x80));
}

INLINE uint32_t to_F8_E5M2FNUZ(uint32_t bits)
{
    return unsigned_zero(bits, code_of(bits, 2, 16, 0x80));
}

INLINE uint32_t to_F32(uint32_t bits)
{
    return bits;
}

INLINE double to_F64(uint32_t bits)
{
    return from_bits(bits);
}

/* clang-format off */
#define ALL_TYPES(X) X(BF16, uint16_t) X(F16, uint16_t) X(F8_E4M3, uint8_t) X(F8_E5M2, uint8_t)    \
    X(F8_E4M3FNUZ, uint8_t) X(F8_E5M2FNUZ, uint8_t) X(F32, uint32_t) X(F64, double)
/* clang-format on */

/* Returns how many elements it has converted, which is none for most dtypes. */
VECTOR_TARGET INLINE size_t narrow_by_hand(wfs_dtype dtype, const wfs_float *restrict from,
                                           uint8_t *restrict to, size_t count)
{
    if (dtype == WFS_DTYPE_F16)
        return narrow_to_halves(from, to, count);
    if (dtype == WFS_DTYPE_BF16)
        return narrow_to_bf16(from, to, count);
    if (dtype == WFS_DTYPE_F8_E4M3)
        return narrow_to_e4m3(from, to, count);
    return 0;
}

#define DEFINE(target, function, name, type, done)                                                 \
    target static void function(const wfs_float *restrict from, uint8_t *restrict to, size_t n)    \
    {                                                                                              \
        for (size_t i = (done); i < n; i++) {                                                      \
            type code = (type)to_##name(bits_of(from[i]));                                         \
            memcpy(to + i * sizeof(code), &code, sizeof(code));                                    \
        }                                                                                          \
    }
#define COMPILE_TWICE(name, type)                                                                  \
    DEFINE(, baseline_##name, name, type, 0)                                                       \
    DEFINE(VECTOR_TARGET, vector_##name, name, type, narrow_by_hand(WFS_DTYPE_##name, from, to, n))
ALL_TYPES(COMPILE_TWICE)

#define LIST(name, type) [WFS_DTYPE_##name] = {baseline_##name, vector_##name},
static const wfs_narrower narrowers[WFS_DTYPE_COUNT][2] = {ALL_TYPES(LIST)};

wfs_narrower wfs_narrower_for(wfs_dtype dtype)
{
    return narrowers[dtype][HAS_VECTOR_TARGET != 0];
}

wfs_narrower wfs_narrower_baseline(wfs_dtype dtype)
{
    return narrowers[dtype][0];
}

/* Rounding towards zero and then marking what was inexact in the last bit loses no tie. */
void wfs_doubles_shorten(void *numbers, size_t count, bool is_final)
{
    for (size_t i = 0; i < count; i++) {
        double exact;
        memcpy(&exact, (char *)numbers + i * sizeof(exact), sizeof(exact));
        float nearest = (float)exact;
        uint32_t bits = bits_of(nearest);
        if (!is_final && nearest != exact && !isnan(exact))
            bits = (bits - (fabsf(nearest) > fabs(exact))) | 1;
        memcpy((char *)numbers + i * sizeof(bits), &bits, sizeof(bits));
    }
}
