/* Encodes a packed block. The result does not depend on the processor. */
#include <limits.h>

#include "base/size.h"
#include "decode/packed/packed_block.h"
#include "decode/quant/by_hand.h"

/* The exponents are chosen from one element in so many. A prime, so as to meet every column. */
#define SAMPLE_STEP 7
#define TALLIES 4
/* Escapes that are written for every group, whether or not it has them: a branch on their count
 * would often be mispredicted. */
#define USUAL_ESCAPES 2
/* Of a block's bytes, in twentieths. */
#define MAX_SHARE 19

/* No wider than the processor's, or the compiler would compare it a byte at a time. */
typedef uint8_t byte_vector __attribute__((vector_size(VECTOR_BYTES)));

INLINE void split(size_t width, const uint8_t *restrict from, uint8_t *restrict tops,
                  uint8_t *restrict lows, size_t count)
{
    for (size_t i = 0; width == 1 && i < count; i++)
        tops[i] = (uint8_t)(from[i] << 1 | from[i] >> 7);
    for (size_t i = 0; width == 2 && i < count; i++) {
        uint16_t element;
        memcpy(&element, from + 2 * i, sizeof(element));
        lows[i] = (uint8_t)(element << 1 | element >> 15);
        tops[i] = (uint8_t)(element >> 7);
    }
    for (size_t i = 0; width == 4 && i < count; i++) {
        lows[i] = (uint8_t)(from[4 * i] << 1 | from[4 * i + 3] >> 7);
        lows[count + i] = (uint8_t)(from[4 * i + 1] << 1 | from[4 * i] >> 7);
        lows[2 * count + i] = (uint8_t)(from[4 * i + 2] << 1 | from[4 * i + 1] >> 7);
        tops[i] = (uint8_t)(from[4 * i + 3] << 1 | from[4 * i + 2] >> 7);
    }
}

static void choose_exponents(wfs_block_head *head, const uint8_t *tops, size_t count)
{
    /* Most samples are alike, and would wait for one another on a single counter. */
    uint16_t tallies[TALLIES][256] = {0};
    int32_t seen[256] = {0};
    size_t step = (size_t)1 << head->kind.spare;
    for (size_t i = 0; i < count; i += SAMPLE_STEP)
        tallies[i % TALLIES][tops[i] & -step]++;
    for (size_t t = 0; t < TALLIES; t++)
        for (size_t top = 0; top < WFS_COUNT(seen); top++)
            seen[top] += tallies[t][top];
    for (size_t code = 0; code < WFS_ESCAPE; code++) {
        size_t best = 0;
        int32_t most = seen[0];
        for (size_t top = 0; top < WFS_COUNT(seen); top += step) {
            best = seen[top] > most ? top : best;
            most = seen[top] > most ? seen[top] : most;
        }
        head->exponents[code] = (uint8_t)best;
        seen[best] = -1;
    }
}

/* Bit number BIT of each of a group's BYTES. */
INLINE uint32_t plane_of(const uint8_t *bytes, size_t bit)
{
    uint32_t plane = 0;
#if defined(__x86_64__)
    for (size_t i = 0; i < WFS_GROUP; i += sizeof(__m128i))
        plane |= (uint32_t)_mm_movemask_epi8(
                     _mm_slli_epi16(_mm_loadu_si128((const void *)(bytes + i)), 7 - (int)bit))
                 << i;
#elif defined(__aarch64__)
    /* Each byte gets the weight of its bit, and three rounds of adding pairs sum each eight. */
    uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t wanted = vdupq_n_u8((uint8_t)(1 << bit));
    uint8x16_t sums = vpaddq_u8(vtstq_u8(vld1q_u8(bytes), wanted) & weights,
                                vtstq_u8(vld1q_u8(bytes + sizeof(sums)), wanted) & weights);
    sums = vpaddq_u8(sums, sums);
    plane = vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(sums, sums)), 0);
#else
    for (size_t i = 0; i < WFS_GROUP; i++)
        plane |= (uint32_t)(bytes[i] >> bit & 1) << i;
#endif
    return plane;
}

/* Returns the end of the escapes, or 0 if that would pass LIMIT. */
INLINE size_t encode(wfs_block_head *head, const uint8_t *from, wfs_block_parts parts, size_t limit,
                     size_t spare, uint8_t *block)
{
    uint8_t tops[WFS_BLOCK] = {0};
    size_t end = parts.escapes;
    uint8_t mask = (uint8_t)(UINT8_MAX << spare);
    split(head->kind.width, from, tops, block + parts.lows, parts.groups * WFS_GROUP);
    choose_exponents(head, tops, parts.groups * WFS_GROUP);
    const wfs_block_head own = *head;
    for (size_t group = 0; group < parts.groups && end <= limit; group++) {
        const uint8_t *top = tops + group * WFS_GROUP;
        uint32_t planes[WFS_CODE_PLANES + CHAR_BIT];
        byte_vector codes[WFS_GROUP / VECTOR_BYTES];
        for (size_t v = 0; v < WFS_COUNT(codes); v++) {
            byte_vector exponents;
            memcpy(&exponents, top + v * VECTOR_BYTES, sizeof(exponents));
            exponents &= mask;
            codes[v] = (byte_vector){0} + WFS_ESCAPE;
            for (uint8_t code = 0; code < WFS_ESCAPE; code++)
                codes[v] &= ~(byte_vector)(exponents == own.exponents[code]) | code;
        }
        for (size_t p = 0; p < WFS_CODE_PLANES; p++)
            planes[p] = plane_of((const uint8_t *)codes, p);
        for (size_t p = 0; p < spare; p++)
            planes[WFS_CODE_PLANES + p] = plane_of(top, p);
        for (size_t p = 0; p < WFS_CODE_PLANES + spare; p++)
            memcpy(block + parts.planes + (p * parts.groups + group) * sizeof(*planes), &planes[p],
                   sizeof(*planes));
        uint32_t escaped = planes[0] & planes[1] & planes[2];
        size_t at = end;
        end += (size_t)__builtin_popcount(escaped);
        for (size_t i = 0; i < USUAL_ESCAPES; i++, escaped &= escaped - 1)
            block[at++] = top[__builtin_ctz(escaped | 1u << (WFS_GROUP - 1))] & mask;
        for (; escaped; escaped &= escaped - 1)
            block[at++] = top[__builtin_ctz(escaped)] & mask;
    }
    return end <= limit ? end : 0;
}

VECTOR_TARGET static size_t encode_in_vectors(wfs_block_head *head, const uint8_t *from,
                                              wfs_block_parts parts, size_t limit, uint8_t *block)
{
    return head->kind.spare ? encode(head, from, parts, limit, head->kind.spare, block)
                            : encode(head, from, parts, limit, 0, block);
}

size_t wfs_block_pack(const uint8_t *bytes, size_t length, wfs_block_kind kind, uint64_t seed,
                      uint8_t *block)
{
    wfs_block_head head = {.kind = kind};
    wfs_block_parts parts = wfs_block_parts_of(kind, length);
    size_t limit = sizeof(head) + length * MAX_SHARE / 20;
    size_t end = 0;
    if (parts.groups && HAS_VECTOR_TARGET)
        end = encode_in_vectors(&head, bytes + kind.lead, parts, limit, block);
    else if (parts.groups)
        end = encode(&head, bytes + kind.lead, parts, limit, kind.spare, block);
    if (!end) {
        head = (wfs_block_head){0};
        parts = wfs_block_parts_of(head.kind, length);
        end = parts.escapes;
    }
    size_t tail = parts.escapes - parts.loose - head.kind.lead;
    memcpy(mempcpy(block + parts.loose, bytes, head.kind.lead), bytes + length - tail, tail);
    size_t size = wfs_round_up(end, sizeof(uint64_t));
    memset(block + end, 0, size - end);
    memcpy(block, &head, sizeof(head));
    wfs_block_sum(block, size, seed, head.sums);
    memcpy(block, head.sums, sizeof(head.sums));
    return size;
}
