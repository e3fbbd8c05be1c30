/* One block of each of ggml's quantised types, as float32. Only the conversions include it.
 *
 * Each unpacks small integers and then scales them. The order of the multiplications is the one
 * that the gguf package uses, so the results agree with it in every bit. */
#pragma once

#include <string.h>

#include "decode/dtype.h"
#include "decode/quant/floats.h"

/* Inlined, so that it is compiled for the instruction set of whichever function it lands in. */
#define INLINE static inline __attribute__((always_inline))
#define BLOCK(name) INLINE void name(const uint8_t *restrict b, wfs_float *restrict to)
#define BY_HAND(name, from_type, to_type)                                                          \
    VECTOR_TARGET INLINE size_t name(const from_type *restrict from, to_type *restrict to,         \
                                     size_t count)

#if defined(__x86_64__)
#define VECTOR_TARGET __attribute__((target("avx2,f16c")))
#define HAS_VECTOR_TARGET __builtin_cpu_supports("avx2")
#define VECTOR_BYTES 32
#elif defined(__aarch64__)
/* Every such processor has NEON. */
#define VECTOR_TARGET
#define HAS_VECTOR_TARGET true
#define VECTOR_BYTES 16
#else
#define VECTOR_TARGET
#define HAS_VECTOR_TARGET false
#define VECTOR_BYTES 16
#endif

/* A loop that the compiler unrolls first is no longer one that it can vectorise. */
#ifdef __clang__
#define VECTOR_LOOP _Pragma("clang loop unroll(disable)")
#else
#define VECTOR_LOOP _Pragma("GCC unroll 1")
#endif

/* Those of E2M1. */
static const float wfs_fp4_values[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                         -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/* The first element is in the low bits. */
INLINE float from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

INLINE float from_half(uint32_t half)
{
    uint32_t sign = (half & 0x8000) << 16;
    uint32_t rest = half & 0x7fff;
    if (rest >= 0x7c00)
        return from_bits(sign | 0x7f800000 | rest << 13);
    if (rest >= 0x400)
        return from_bits(sign | ((rest << 13) + ((127 - 15) << 23)));
    return (float)rest * (sign ? -0x1p-24F : 0x1p-24F);
}

INLINE uint32_t word_at(const uint8_t *bytes, size_t index)
{
    uint32_t word;
    memcpy(&word, bytes + index * sizeof(word), sizeof(word));
    return word;
}

INLINE float half_at(const uint8_t *bytes)
{
    return from_half(bytes[0] | (uint32_t)bytes[1] << 8);
}

INLINE void scale(wfs_float *restrict to, const int8_t *restrict q, int count, float factor)
{
    VECTOR_LOOP
    for (int i = 0; i < count; i++)
        to[i] = factor * (float)q[i];
}

INLINE void scale_less(wfs_float *restrict to, const int8_t *restrict q, int count, float factor,
                       float less)
{
    VECTOR_LOOP
    for (int i = 0; i < count; i++)
        to[i] = factor * (float)q[i] - less;
}

INLINE void scale_plus(wfs_float *restrict to, const int8_t *restrict q, int count, float factor,
                       float plus)
{
    VECTOR_LOOP
    for (int i = 0; i < count; i++)
        to[i] = factor * (float)q[i] + plus;
    /* Of two NaNs the first operand's survives, and a compiler may put either first. */
    for (int i = 0; plus != plus && i < count; i++) {
        float product = factor * (float)q[i];
        to[i] = product != product ? product : to[i];
    }
}

/* Splits each of WIDTH bytes into fields of BITS, lowest first: field F of byte I, plus BIAS,
 * becomes q[F * WIDTH + I]. */
INLINE void unpack(int8_t *restrict q, const uint8_t *restrict bytes, int width, int bits, int bias)
{
    for (int field = 0; field < 8 / bits; field++) {
        VECTOR_LOOP
        for (int i = 0; i < width; i++)
            q[field * width + i] =
                (int8_t)((bytes[i] >> (field * bits) & ((1 << bits) - 1)) + bias);
    }
}

/* The same, but adds each field, moved up by SHIFT, to what is there. */
INLINE void unpack_high(int8_t *restrict q, const uint8_t *restrict bytes, int width, int bits,
                        int shift)
{
    for (int field = 0; field < 8 / bits; field++) {
        VECTOR_LOOP
        for (int i = 0; i < width; i++)
            q[field * width + i] =
                (int8_t)(q[field * width + i] +
                         ((bytes[i] >> (field * bits) & ((1 << bits) - 1)) << shift));
    }
}

INLINE void add_fifth_bits(int8_t *restrict q, const uint8_t *restrict b)
{
    uint32_t bits = b[0] | (uint32_t)b[1] << 8 | (uint32_t)b[2] << 16 | (uint32_t)b[3] << 24;
    VECTOR_LOOP
    for (int i = 0; i < 32; i++)
        q[i] = (int8_t)(q[i] + (int)((bits >> i & 1) << 4));
}

INLINE void look_up(int8_t *restrict q, const uint8_t *restrict bytes, const int8_t levels[16])
{
    for (int i = 0; i < 16; i++) {
        q[i] = levels[bytes[i] & 15];
        q[16 + i] = levels[bytes[i] >> 4];
    }
}

BLOCK(block_Q4_0)
{
    int8_t q[32];
    unpack(q, b + 2, 16, 4, -8);
    scale(to, q, 32, half_at(b));
}

BLOCK(block_Q4_1)
{
    int8_t q[32];
    unpack(q, b + 4, 16, 4, 0);
    scale_plus(to, q, 32, half_at(b), half_at(b + 2));
}

BLOCK(block_Q5_0)
{
    int8_t q[32];
    unpack(q, b + 6, 16, 4, -16);
    add_fifth_bits(q, b + 2);
    scale(to, q, 32, half_at(b));
}

BLOCK(block_Q5_1)
{
    int8_t q[32];
    unpack(q, b + 8, 16, 4, 0);
    add_fifth_bits(q, b + 4);
    scale_plus(to, q, 32, half_at(b), half_at(b + 2));
}

BLOCK(block_Q8_0)
{
    scale(to, (const int8_t *)b + 2, 32, half_at(b));
}

BLOCK(block_Q2_K)
{
    int8_t q[256];
    unpack(q, b + 16, 32, 2, 0);
    unpack(q + 128, b + 48, 32, 2, 0);
    float factor = half_at(b + 80);
    float less = half_at(b + 82);
    for (int g = 0; g < 16; g++)
        scale_less(to + 16 * g, q + 16 * g, 16, factor * (float)(b[g] & 15),
                   less * (float)(b[g] >> 4));
}

BLOCK(block_Q3_K)
{
    int8_t q[256];
    int8_t groups[16];
    unpack(q, b + 32, 32, 2, -4);
    unpack(q + 128, b + 64, 32, 2, -4);
    unpack_high(q, b, 32, 1, 2);
    unpack(groups, b + 96, 8, 4, -32);
    unpack_high(groups, b + 104, 4, 2, 4);
    float factor = half_at(b + 108);
    for (int g = 0; g < 16; g++)
        scale(to + 16 * g, q + 16 * g, 16, factor * (float)groups[g]);
}

/* Q4_K and Q5_K begin alike: two halves, then a 6-bit scale and minimum for each of 8 groups. */
INLINE void scale_k_groups(const uint8_t *restrict b, const int8_t *restrict q,
                           wfs_float *restrict to)
{
    float factor = half_at(b);
    float less = half_at(b + 2);
    const uint8_t *s = b + 4;
    int times[8];
    int least[8];
    for (int g = 0; g < 4; g++) {
        times[g] = s[g] & 63;
        least[g] = s[g + 4] & 63;
        times[g + 4] = (s[g + 8] & 15) | (s[g] >> 6) << 4;
        least[g + 4] = s[g + 8] >> 4 | (s[g + 4] >> 6) << 4;
    }
    VECTOR_LOOP
    for (int g = 0; g < 8; g++)
        scale_less(to + 32 * g, q + 32 * g, 32, factor * (float)times[g], less * (float)least[g]);
}

BLOCK(block_Q4_K)
{
    int8_t q[256];
    for (int i = 0; i < 4; i++)
        unpack(q + 64 * i, b + 16 + 32 * i, 32, 4, 0);
    scale_k_groups(b, q, to);
}

BLOCK(block_Q5_K)
{
    int8_t q[256];
    for (int i = 0; i < 4; i++)
        unpack(q + 64 * i, b + 48 + 32 * i, 32, 4, 0);
    unpack_high(q, b + 16, 32, 1, 4);
    scale_k_groups(b, q, to);
}

BLOCK(block_Q6_K)
{
    int8_t q[256];
    for (int i = 0; i < 2; i++) {
        unpack(q + 128 * i, b + 64 * i, 64, 4, -32);
        unpack_high(q + 128 * i, b + 128 + 32 * i, 32, 2, 4);
    }
    float factor = half_at(b + 208);
    for (int g = 0; g < 16; g++)
        scale(to + 16 * g, q + 16 * g, 16, factor * (float)(int8_t)b[192 + g]);
}

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

BLOCK(block_IQ4_NL)
{
    int8_t q[32];
    look_up(q, b + 2, iq4_levels);
    scale(to, q, 32, half_at(b));
}

BLOCK(block_IQ4_XS)
{
    float factor = half_at(b);
    for (int g = 0; g < 8; g++) {
        int8_t q[32];
        int low = b[4 + g / 2] >> (g % 2 * 4) & 15;
        int high = b[2 + g / 4] >> (g % 4 * 2) & 3;
        look_up(q, b + 8 + 16 * g, iq4_levels);
        scale(to + 32 * g, q, 32, factor * (float)((low | high << 4) - 32));
    }
}

/* A byte is a base-3 fraction: multiplying by 3 brings each digit to the top in turn. */
INLINE void unpack_trits(int8_t *restrict q, const uint8_t *restrict bytes, int width, int digits)
{
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3) {
        VECTOR_LOOP
        for (int i = 0; i < width; i++)
            q[digit * width + i] = (int8_t)(((uint8_t)(bytes[i] * power) * 3 >> 8) - 1);
    }
}

BLOCK(block_TQ1_0)
{
    int8_t q[256];
    unpack_trits(q, b, 32, 5);
    unpack_trits(q + 160, b + 32, 16, 5);
    unpack_trits(q + 240, b + 48, 4, 4);
    scale(to, q, 256, half_at(b + 52));
}

BLOCK(block_TQ2_0)
{
    int8_t q[256];
    unpack(q, b, 32, 2, -1);
    unpack(q + 128, b + 32, 32, 2, -1);
    scale(to, q, 256, half_at(b + 64));
}

/* E2M1's, doubled to make them integers, so that each factor is halved. */
static const int8_t fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

BLOCK(block_MXFP4)
{
    int8_t q[32];
    look_up(q, b + 1, fp4_levels);
    scale(to, q, 32, from_bits(b[0] < 2 ? 0x200000U << b[0] : (b[0] - 1U) << 23));
}

/* A sign, an exponent and FRACTION bits, where no pattern is infinite or NaN. */
INLINE float finite_float8(uint32_t byte, uint32_t fraction, uint32_t bias)
{
    uint32_t rest = byte & 0x7f;
    float value = rest >> fraction ? from_bits((rest << (23 - fraction)) + ((127 - bias) << 23))
                                   : (float)rest * from_bits((128 - bias - fraction) << 23);
    return byte & 0x80 ? -value : value;
}

/* Each factor is an E4M3 without a sign, whose NaN counts as zero. */
BLOCK(block_NVFP4)
{
    for (int g = 0; g < 4; g++) {
        int8_t q[16];
        for (int i = 0; i < 8; i++) {
            q[i] = fp4_levels[b[4 + 8 * g + i] & 15];
            q[8 + i] = fp4_levels[b[4 + 8 * g + i] >> 4];
        }
        scale(to + 16 * g, q, 16, b[g] == 0x7f ? 0 : finite_float8(b[g] & 0x7f, 3, 7) / 2);
    }
}
