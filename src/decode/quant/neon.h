/* The conversions of by_hand.h, for aarch64. */
#pragma once

#include <arm_neon.h>

#include "decode/quant/blocks.h"

#define LANES 8

/* As bytes, which may lie anywhere. */
INLINE float32x4_t load_floats(const wfs_float *from)
{
    return vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)from));
}

INLINE void store_floats(wfs_float *to, float32x4_t floats)
{
    vst1q_u8((uint8_t *)to, vreinterpretq_u8_f32(floats));
}

BY_HAND(widen_halves, uint8_t, wfs_float)
{
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(from + 2 * i));
        store_floats(to + i, vcvt_f32_f16(vget_low_f16(halves)));
        store_floats(to + i + LANES / 2, vcvt_high_f32_f16(halves));
    }
    return count - count % LANES;
}

/* Moved into a half, an E4M3 is 256 times too small, and its NaN is a number. */
BY_HAND(widen_e4m3, uint8_t, wfs_float)
{
    uint16x8_t nan = vdupq_n_u16(0x3f80);
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        int8x8_t bytes = vreinterpret_s8_u8(vld1_u8(from + i));
        uint16x8_t bits = vreinterpretq_u16_s16(vshll_n_s8(bytes, 7)) & vdupq_n_u16(0xbfff);
        bits ^= vceqq_u16(bits & nan, nan) & vdupq_n_u16(0x3f80 ^ 0x7e00);
        float16x8_t halves = vreinterpretq_f16_u16(bits);
        store_floats(to + i, vmulq_n_f32(vcvt_f32_f16(vget_low_f16(halves)), 256));
        store_floats(to + i + LANES / 2, vmulq_n_f32(vcvt_high_f32_f16(halves), 256));
    }
    return count - count % LANES;
}

BY_HAND(narrow_to_halves, wfs_float, uint8_t)
{
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        float16x4_t low = vcvt_f16_f32(load_floats(from + i));
        float16x8_t halves = vcvt_high_f16_f32(low, load_floats(from + i + LANES / 2));
        vst1q_u8(to + 2 * i, vreinterpretq_u8_f16(halves));
    }
    return count - count % LANES;
}

/* A NaN becomes all ones. */
INLINE uint16x4_t round_to_bf16(float32x4_t floats)
{
    uint32x4_t bits = vreinterpretq_u32_f32(floats);
    uint32x4_t rounded = bits + (bits >> 16 & 1) + 0x7fff;
    return vshrn_n_u32(vornq_u32(rounded, vceqq_f32(floats, floats)), 16);
}

BY_HAND(narrow_to_bf16, wfs_float, uint8_t)
{
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        uint16x8_t codes = vcombine_u16(round_to_bf16(load_floats(from + i)),
                                        round_to_bf16(load_floats(from + i + LANES / 2)));
        vst1q_u8(to + 2 * i, vreinterpretq_u8_u16(codes));
    }
    return count - count % LANES;
}

/* Adding 2^20 times its own power of two rounds a magnitude to three bits. NaN saturates with the
 * rest, and then gets the one bit that parts it from the largest number. */
INLINE uint16x4_t round_to_e4m3(float32x4_t floats)
{
    uint32x4_t bits = vreinterpretq_u32_f32(floats);
    uint32x4_t size = vminq_u32(bits & INT32_MAX, vreinterpretq_u32_f32(vdupq_n_f32(448)));
    uint32x4_t power = vmaxq_u32(size & 0x7f800000, vreinterpretq_u32_f32(vdupq_n_f32(0x1p-6F)));
    uint32x4_t anchor = power + (20 << 23);
    float32x4_t sum = vreinterpretq_f32_u32(size) + vreinterpretq_f32_u32(anchor);
    uint32x4_t code = vreinterpretq_u32_f32(sum) - anchor + (power >> 20) - ((127 - 6) << 3);
    uint32x4_t is_nan = ~vceqq_f32(floats, floats) & 1;
    return vmovn_u32((bits >> 24 & 0x80) | code | is_nan);
}

BY_HAND(narrow_to_e4m3, wfs_float, uint8_t)
{
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        uint16x8_t codes = vcombine_u16(round_to_e4m3(load_floats(from + i)),
                                        round_to_e4m3(load_floats(from + i + LANES / 2)));
        vst1_u8(to + i, vmovn_u16(codes));
    }
    return count - count % LANES;
}
