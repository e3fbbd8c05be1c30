#include "decode/words.h"

#include <byteswap.h>
#include <string.h>

/* The float16 scales of a block, where they are all that has a byte order. */
typedef struct block_scales {
    bool known;
    uint8_t offset;
    uint8_t count;
} block_scales;

static const block_scales scales[WFS_DTYPE_COUNT] = {
    [WFS_DTYPE_Q4_0] = {true, 0, 1},   [WFS_DTYPE_Q4_1] = {true, 0, 2},
    [WFS_DTYPE_Q8_0] = {true, 0, 1},   [WFS_DTYPE_Q8_1] = {true, 0, 2},
    [WFS_DTYPE_Q2_K] = {true, 80, 2},  [WFS_DTYPE_Q3_K] = {true, 108, 1},
    [WFS_DTYPE_Q4_K] = {true, 0, 2},   [WFS_DTYPE_Q5_K] = {true, 0, 2},
    [WFS_DTYPE_Q6_K] = {true, 208, 1}, [WFS_DTYPE_IQ4_NL] = {true, 0, 1},
    [WFS_DTYPE_TQ1_0] = {true, 52, 1}, [WFS_DTYPE_TQ2_0] = {true, 64, 1},
    [WFS_DTYPE_MXFP4] = {true, 0, 0},  [WFS_DTYPE_NVFP4] = {true, 0, 0},
    [WFS_DTYPE_F4] = {true, 0, 0},
};

static bool has_sign_bit(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_F16 || dtype == WFS_DTYPE_BF16 || dtype == WFS_DTYPE_F32 ||
           dtype == WFS_DTYPE_F64 || dtype == WFS_DTYPE_F8_E4M3 || dtype == WFS_DTYPE_F8_E5M2;
}

static bool is_integer(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_I8 || dtype == WFS_DTYPE_I16 || dtype == WFS_DTYPE_I32 ||
           dtype == WFS_DTYPE_I64 || dtype == WFS_DTYPE_U8 || dtype == WFS_DTYPE_U16 ||
           dtype == WFS_DTYPE_U32 || dtype == WFS_DTYPE_U64;
}

bool wfs_decoder_set_big_endian(wfs_decoder *decoder)
{
    wfs_dtype dtype = decoder->dtype;
    if (wfs_dtype_describe(dtype)->block_elements > 1) {
        decoder->word = scales[dtype].count ? 2 : 0;
        return scales[dtype].known;
    }
    if (decoder->unit > 1 && dtype != WFS_DTYPE_UNKNOWN)
        decoder->word = (uint8_t)(wfs_dtype_is_complex(dtype) ? decoder->unit / 2 : decoder->unit);
    return decoder->unit == 1 || dtype != WFS_DTYPE_UNKNOWN;
}

bool wfs_decoder_set_signs(wfs_decoder *decoder, bool conjugate, bool negate)
{
    wfs_dtype dtype = decoder->dtype;
    if (conjugate && wfs_dtype_is_complex(dtype))
        decoder->stages |= WFS_STAGE_CONJUGATE;
    if (negate)
        decoder->stages |= WFS_STAGE_NEGATE;
    return wfs_dtype_is_complex(dtype) || has_sign_bit(dtype) || is_integer(dtype) ||
           !(conjugate || negate);
}

#define REVERSE(bits, bytes, length)                                                               \
    for (size_t at = 0; at < (length); at += (bits) / 8) {                                         \
        uint##bits##_t value;                                                                      \
        memcpy(&value, (bytes) + at, sizeof(value));                                               \
        value = bswap_##bits(value);                                                               \
        memcpy((bytes) + at, &value, sizeof(value));                                               \
    }

static void reverse_any(uint8_t *bytes, size_t length, size_t word)
{
    for (uint8_t *end = bytes + length; bytes < end; bytes += word) {
        for (size_t low = 0, high = word - 1; low < high; low++, high--) {
            uint8_t kept = bytes[low];
            bytes[low] = bytes[high];
            bytes[high] = kept;
        }
    }
}

static void reverse_words(uint8_t *bytes, size_t length, size_t word)
{
    if (word == 2) {
        REVERSE(16, bytes, length)
    } else if (word == 4) {
        REVERSE(32, bytes, length)
    } else if (word == 8) {
        REVERSE(64, bytes, length)
    } else {
        reverse_any(bytes, length, word);
    }
}

static void swap(const wfs_decoder *decoder, uint8_t *bytes, size_t count)
{
    const block_scales *block = &scales[decoder->dtype];
    if (!block->known) {
        reverse_words(bytes, count * decoder->unit, decoder->word);
        return;
    }
    for (size_t i = 0; i < count; i++)
        reverse_words(bytes + i * decoder->unit + block->offset, block->count * 2, 2);
}

/* Flips the sign of the number that ends at byte END of each element. */
static void flip_signs(uint8_t *bytes, size_t count, size_t unit, size_t end)
{
    for (size_t i = 0; i < count; i++)
        bytes[i * unit + end - 1] ^= 0x80;
}

static void negate_integers(uint8_t *bytes, size_t count, size_t unit)
{
    for (size_t i = 0; i < count; i++) {
        unsigned carry = 1;
        for (uint8_t *byte = bytes + i * unit; byte < bytes + (i + 1) * unit; byte++) {
            carry += (uint8_t) ~*byte;
            *byte = (uint8_t)carry;
            carry >>= 8;
        }
    }
}

void wfs_words_adjust(const wfs_decoder *decoder, uint8_t *bytes, size_t count)
{
    size_t unit = decoder->unit;
    bool negate = decoder->stages & WFS_STAGE_NEGATE;
    bool conjugate = decoder->stages & WFS_STAGE_CONJUGATE;
    if (decoder->word)
        swap(decoder, bytes, count);
    if (negate && wfs_dtype_is_complex(decoder->dtype))
        flip_signs(bytes, count, unit, unit / 2);
    if (negate && is_integer(decoder->dtype))
        negate_integers(bytes, count, unit);
    else if (negate != conjugate)
        flip_signs(bytes, count, unit, unit);
}
