/* One block of each of ggml's types that index a lattice, as float32. Only widen.c includes this.
 *
 * Eight elements share an index, or two for IQ3, and a byte of signs. */
#pragma once

#include "decode/quant/blocks.h"
#include "decode/quant/grids.h"

INLINE uint32_t u16_at(const uint8_t *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8;
}

INLINE uint32_t u32_at(const uint8_t *bytes)
{
    return u16_at(bytes) | u16_at(bytes + 2) << 16;
}

/* Of eight signs seven are stored, and the last makes the number of minuses even. */
INLINE uint32_t with_parity(uint32_t seven)
{
    return (seven & 127) | (uint32_t)__builtin_parity(seven & 127) << 7;
}

INLINE float with_sign(int32_t magnitude, uint32_t signs, int element)
{
    int32_t minus = -(int32_t)(signs >> element & 1);
    return (float)((magnitude ^ minus) - minus);
}

/* The levels are 8, 25 and 43. */
INLINE void eight_of_iq2(wfs_float *restrict to, uint32_t point, uint32_t signs, float factor)
{
    VECTOR_LOOP
    for (int i = 0; i < 8; i++) {
        int32_t level = (int32_t)(point >> (2 * i) & 3);
        to[i] = factor * with_sign(8 + 17 * level + (level >> 1), signs, i);
    }
}

/* The levels are FIRST, 3 * FIRST and so on, except that the top one is higher by TOP. */
INLINE void eight_of_iq3(wfs_float *restrict to, uint32_t points, uint32_t signs, float factor,
                         int32_t first, int32_t top)
{
    VECTOR_LOOP
    for (int i = 0; i < 8; i++) {
        int32_t level = (int32_t)(points >> (3 * i) & 7);
        to[i] = factor * with_sign(first * (2 * level + 1) + top * ((level + 1) >> 3), signs, i);
    }
}

/* The levels are -1, 0 and 1, all moved up or down by an eighth. */
INLINE void eight_of_iq1(wfs_float *restrict to, uint32_t index, uint32_t is_down, float factor)
{
    uint32_t point = grid_IQ1_S[index];
    float shift = -0.875F - 0.25F * (float)is_down;
    VECTOR_LOOP
    for (int i = 0; i < 8; i++)
        to[i] = factor * ((float)(int32_t)(point >> (2 * i) & 3) + shift);
}

INLINE uint32_t nibble(const uint8_t *bytes, int index)
{
    return bytes[index / 2] >> (index % 2 * 4) & 15;
}

INLINE float iq2_factor(float block, uint32_t group)
{
    return block * (0.5F + (float)group) * 0.25F;
}

BLOCK(block_IQ2_XXS)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++) {
        const uint8_t *group = b + 2 + e / 4 * 8;
        uint32_t rest = u32_at(group + 4);
        eight_of_iq2(to + 8 * e, grid_IQ2_XXS[group[e % 4]], with_parity(rest >> (e % 4 * 7)),
                     iq2_factor(block, rest >> 28));
    }
}

BLOCK(block_IQ2_XS)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++) {
        uint32_t word = u16_at(b + 2 + 2 * e);
        eight_of_iq2(to + 8 * e, grid_IQ2_XS[word & 511], with_parity(word >> 9),
                     iq2_factor(block, nibble(b + 66, e / 2)));
    }
}

BLOCK(block_IQ2_S)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++)
        eight_of_iq2(to + 8 * e, grid_IQ2_S[b[2 + e] | (b[66 + e / 4] >> (e % 4 * 2) & 3) << 8],
                     b[34 + e], iq2_factor(block, nibble(b + 74, e / 2)));
}

BLOCK(block_IQ3_XXS)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++) {
        uint32_t rest = u32_at(b + 66 + e / 4 * 4);
        uint32_t points = grid_IQ3_XXS[b[2 + 2 * e]] | (uint32_t)grid_IQ3_XXS[b[3 + 2 * e]] << 12;
        eight_of_iq3(to + 8 * e, points, with_parity(rest >> (e % 4 * 7)),
                     block * (0.5F + (float)(rest >> 28)) * 0.5F, 4, 2);
    }
}

BLOCK(block_IQ3_S)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++) {
        uint32_t high = b[66 + e / 4] >> (e % 4 * 2);
        uint32_t points = grid_IQ3_S[b[2 + 2 * e] | (high & 1) << 8] |
                          (uint32_t)grid_IQ3_S[b[3 + 2 * e] | (high & 2) << 7] << 12;
        eight_of_iq3(to + 8 * e, points, b[74 + e], block * (float)(1 + 2 * nibble(b + 106, e / 4)),
                     1, 0);
    }
}

BLOCK(block_IQ1_S)
{
    float block = half_at(b);
    for (int e = 0; e < 32; e++) {
        uint32_t high = u16_at(b + 34 + e / 4 * 2);
        eight_of_iq1(to + 8 * e, b[2 + e] | (high >> (e % 4 * 3) & 7) << 8, high >> 15,
                     block * (float)(2 * (high >> 12 & 7) + 1));
    }
}

/* The block's factor is spread over the top nibbles of four words. */
BLOCK(block_IQ1_M)
{
    float block =
        from_half(b[49] >> 4 | (b[51] & 0xf0) | (b[53] & 0xf0) << 4 | (b[55] & 0xf0) << 8);
    for (int e = 0; e < 32; e++) {
        uint32_t high = nibble(b + 32, e);
        uint32_t group = u16_at(b + 48 + e / 8 * 2) >> (e / 2 % 4 * 3) & 7;
        eight_of_iq1(to + 8 * e, b[e] | (high & 7) << 8, high >> 3, block * (float)(2 * group + 1));
    }
}
