/* The conversions of by_hand.h, for x86-64. */
#pragma once

#include <immintrin.h>
#include <math.h>

#include "decode/quant/blocks.h"

#define LANES 16

BY_HAND(widen_halves, uint8_t, wfs_float)
{
    for (size_t i = 0; i + LANES / 2 <= count; i += LANES / 2)
        _mm256_storeu_ps((void *)(to + i),
                         _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 2 * i))));
    return count - count % (LANES / 2);
}

/* Moved into a half, an E4M3 is 256 times too small, and its NaN is a number. */
BY_HAND(widen_e4m3, uint8_t, wfs_float)
{
    __m256 factor = _mm256_set1_ps(256);
    __m256i nan = _mm256_set1_epi16(0x3f80);
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        __m256i h = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(from + i)));
        h = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(h, 7));
        __m256i is_nan = _mm256_cmpeq_epi16(_mm256_and_si256(h, nan), nan);
        h = _mm256_xor_si256(h, _mm256_and_si256(is_nan, _mm256_set1_epi16(0x3f80 ^ 0x7e00)));
        _mm256_storeu_ps((void *)(to + i), _mm256_cvtph_ps(_mm256_castsi256_si128(h)) * factor);
        _mm256_storeu_ps((void *)(to + i + 8),
                         _mm256_cvtph_ps(_mm256_extracti128_si256(h, 1)) * factor);
    }
    return count - count % LANES;
}

BY_HAND(narrow_to_halves, wfs_float, uint8_t)
{
    for (size_t i = 0; i + LANES / 2 <= count; i += LANES / 2)
        _mm_storeu_si128(
            (void *)(to + 2 * i),
            _mm256_cvtps_ph(_mm256_loadu_ps((const void *)(from + i)), _MM_FROUND_TO_NEAREST_INT));
    return count - count % (LANES / 2);
}

/* A NaN becomes all ones, which the signed packing keeps. */
VECTOR_TARGET INLINE __m256i round_to_bf16(__m256 floats)
{
    __m256i bits = _mm256_castps_si256(floats);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(floats, floats, _CMP_UNORD_Q));
    return _mm256_srai_epi32(_mm256_or_si256(bits, is_nan), 16);
}

BY_HAND(narrow_to_bf16, wfs_float, uint8_t)
{
    for (size_t i = 0; i + LANES <= count; i += LANES) {
        __m256i packed =
            _mm256_packs_epi32(round_to_bf16(_mm256_loadu_ps((const void *)(from + i))),
                               round_to_bf16(_mm256_loadu_ps((const void *)(from + i + 8))));
        _mm256_storeu_si256((void *)(to + 2 * i), _mm256_permute4x64_epi64(packed, 0xd8));
    }
    return count - count % LANES;
}

/* Adding 2^20 times its own power of two rounds a magnitude to three bits. NaN passes the minimum,
 * and saturates in the packing. */
VECTOR_TARGET INLINE __m256i round_to_e4m3(__m256 floats)
{
    __m256 size =
        _mm256_min_ps(_mm256_set1_ps(448), _mm256_andnot_ps(_mm256_set1_ps(-0.0F), floats));
    __m256 power =
        _mm256_max_ps(_mm256_and_ps(size, _mm256_set1_ps(INFINITY)), _mm256_set1_ps(0x1p-6F));
    __m256 anchor = power * 0x1p20F;
    __m256i steps =
        _mm256_sub_epi32(_mm256_castps_si256(size + anchor), _mm256_castps_si256(anchor));
    __m256i base = _mm256_sub_epi32(_mm256_srli_epi32(_mm256_castps_si256(power), 20),
                                    _mm256_set1_epi32((127 - 6) << 3));
    return _mm256_add_epi32(steps, base);
}

VECTOR_TARGET INLINE __m256i pack_bytes(const __m256i words[4])
{
    return _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]),
                              _mm256_packs_epi32(words[2], words[3]));
}

BY_HAND(narrow_to_e4m3, wfs_float, uint8_t)
{
    size_t i = 0;
    for (; i + sizeof(__m256i) <= count; i += sizeof(__m256i)) {
        __m256i bits[4];
        __m256i codes[4];
        for (size_t k = 0; k < 4; k++) {
            bits[k] = _mm256_castps_si256(_mm256_loadu_ps((const void *)(from + i + 8 * k)));
            codes[k] = round_to_e4m3(_mm256_castsi256_ps(bits[k]));
        }
        __m256i signs = _mm256_and_si256(pack_bytes(bits), _mm256_set1_epi8(INT8_MIN));
        _mm256_storeu_si256((void *)(to + i),
                            _mm256_permutevar8x32_epi32(_mm256_or_si256(pack_bytes(codes), signs),
                                                        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    return i;
}
