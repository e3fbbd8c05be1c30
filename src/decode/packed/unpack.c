/* Checks and decodes a packed block: first the top bytes of a stretch, then its whole elements. */
#include "base/size.h"
#include "decode/packed/packed_block.h"
#include "decode/quant/by_hand.h"

/* Groups whose top bytes stay in the L1 cache. */
#define STRETCH 64

typedef struct unpacking {
    const uint8_t *block;
    wfs_block_head head;
    wfs_block_parts parts;
    const uint8_t *escape; /* the next */
} unpacking;

/* No sum of words can overflow, so no change of one or two words leaves both as they were. Unlike
 * a CRC, they may be taken in any order. Here each lane adds up its own running sum, which weighs a
 * word by the rounds that are left. */
INLINE void sum(const uint8_t *block, size_t size, uint64_t seed, uint64_t sums[2])
{
    typedef uint64_t lanes __attribute__((vector_size(VECTOR_BYTES)));
    const size_t round = VECTOR_BYTES / sizeof(uint32_t);
    const uint8_t *words = block + offsetof(wfs_block_head, kind);
    size_t count = (size - offsetof(wfs_block_head, kind)) / sizeof(uint32_t);
    size_t done = count - count % round;
    lanes plain[2] = {0};
    lanes running[2] = {0};
    for (size_t i = 0; i < done; i += round) {
        lanes pairs;
        memcpy(&pairs, words + i * sizeof(uint32_t), sizeof(pairs));
        running[0] += plain[0] += pairs & UINT32_MAX;
        running[1] += plain[1] += pairs >> 32;
    }
    sums[0] = seed;
    sums[1] = 0;
    for (size_t i = 0; i < round; i++) {
        sums[0] += plain[i % 2][i / 2];
        sums[1] += (done + i + 1) * plain[i % 2][i / 2] - round * running[i % 2][i / 2];
    }
    for (size_t i = done; i < count; i++) {
        sums[0] += word_at(words, i);
        sums[1] += (i + 1) * word_at(words, i);
    }
}

VECTOR_TARGET static void sum_in_vectors(const uint8_t *block, size_t size, uint64_t seed,
                                         uint64_t sums[2])
{
    sum(block, size, seed, sums);
}

void wfs_block_sum(const uint8_t *block, size_t size, uint64_t seed, uint64_t sums[2])
{
    if (HAS_VECTOR_TARGET)
        sum_in_vectors(block, size, seed, sums);
    else
        sum(block, size, seed, sums);
}

INLINE uint32_t plane_at(const unpacking *u, size_t plane, size_t group)
{
    return word_at(u->block + u->parts.planes, plane * u->parts.groups + group);
}

INLINE uint32_t escapes_at(const unpacking *u, size_t group)
{
    return plane_at(u, 0, group) & plane_at(u, 1, group) & plane_at(u, 2, group);
}

INLINE size_t escapes_before(const unpacking *u, size_t end)
{
    size_t count = 0;
    for (size_t group = 0; group < end; group++)
        count += (size_t)__builtin_popcount(escapes_at(u, group));
    return count;
}

VECTOR_TARGET static size_t count_in_vectors(const unpacking *u)
{
    return escapes_before(u, u->parts.groups);
}

size_t wfs_block_measure(const uint8_t *block, size_t available, size_t length)
{
    unpacking u = {block};
    if (available < sizeof(u.head))
        return 0;
    memcpy(&u.head, block, sizeof(u.head));
    if (!wfs_block_head_is_known(&u.head))
        return 0;
    u.parts = wfs_block_parts_of(u.head.kind, length);
    if (u.parts.escapes > available)
        return 0;
    size_t escapes = HAS_VECTOR_TARGET ? count_in_vectors(&u) : escapes_before(&u, u.parts.groups);
    size_t size = wfs_round_up(u.parts.escapes + escapes, sizeof(uint64_t));
    return size <= available ? size : 0;
}

const char *wfs_block_check(const uint8_t *block, size_t size, uint64_t seed, size_t length)
{
    wfs_block_head head;
    uint64_t sums[2];
    if (!wfs_block_size_is_possible(size))
        return "its size is impossible";
    memcpy(&head, block, sizeof(head));
    wfs_block_sum(block, size, seed, sums);
    if (memcmp(sums, head.sums, sizeof(sums)) != 0)
        return "its checksum is wrong";
    if (!wfs_block_head_is_known(&head))
        return "its kind is unknown";
    return wfs_block_measure(block, size, length) == size ? NULL
                                                          : "its size does not fit its codes";
}

static void find_tops(unpacking *u, size_t first, size_t count, uint8_t *restrict tops)
{
    for (size_t group = first; group < first + count; group++, tops += WFS_GROUP) {
        uint32_t planes[] = {plane_at(u, 0, group), plane_at(u, 1, group), plane_at(u, 2, group)};
        for (size_t i = 0; i < WFS_GROUP; i++) {
            unsigned code =
                (planes[0] >> i & 1) | (planes[1] >> i & 1) << 1 | (planes[2] >> i & 1) << 2;
            tops[i] = code == WFS_ESCAPE ? *u->escape : u->head.exponents[code];
            u->escape += code == WFS_ESCAPE;
        }
        for (size_t bit = 0; bit < u->head.kind.spare; bit++)
            for (size_t i = 0; i < WFS_GROUP; i++)
                tops[i] |= (plane_at(u, WFS_CODE_PLANES + bit, group) >> i & 1) << bit;
    }
}

#if defined(__x86_64__)
/* A byte of all ones for each bit that is set. */
VECTOR_TARGET INLINE __m256i spread(uint32_t plane)
{
    __m256i bits = _mm256_set1_epi64x((long long)0x8040201008040201);
    __m256i bytes =
        _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    __m256i copies = _mm256_shuffle_epi8(_mm256_set1_epi32((int)plane), bytes);
    return _mm256_cmpeq_epi8(_mm256_and_si256(copies, bits), bits);
}

/* Many groups have no escape, so a branch on that would be mispredicted. Instead, the
 * count of escapes up to each place picks its byte out of the next sixteen. */
VECTOR_TARGET static void find_tops_in_vectors(unpacking *u, size_t first, size_t count,
                                               uint8_t *restrict tops)
{
    const unpacking own = *u;
    const uint8_t *escape = own.escape;
    __m256i table = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)u->head.exponents));
    for (size_t group = first; group < first + count; group++, tops += WFS_GROUP) {
        __m256i code = _mm256_setzero_si256();
        for (size_t plane = WFS_CODE_PLANES; plane-- > 0;)
            code =
                _mm256_sub_epi8(_mm256_add_epi8(code, code), spread(plane_at(&own, plane, group)));
        __m256i escaped = _mm256_cmpeq_epi8(code, _mm256_set1_epi8(WFS_ESCAPE));
        __m256i counts = _mm256_add_epi8(escaped, _mm256_slli_si256(escaped, 1));
        counts = _mm256_add_epi8(counts, _mm256_slli_si256(counts, 2));
        counts = _mm256_add_epi8(counts, _mm256_slli_si256(counts, 4));
        counts = _mm256_add_epi8(counts, _mm256_slli_si256(counts, 8));
        uint32_t mask = (uint32_t)_mm256_movemask_epi8(escaped);
        __m256i next = _mm256_inserti128_si256(
            _mm256_castsi128_si256(_mm_loadu_si128((const void *)escape)),
            _mm_loadu_si128((const void *)(escape + __builtin_popcount(mask & UINT16_MAX))), 1);
        escape += __builtin_popcount(mask);
        next =
            _mm256_and_si256(_mm256_shuffle_epi8(next, _mm256_sub_epi8(escaped, counts)), escaped);
        __m256i top = _mm256_or_si256(_mm256_shuffle_epi8(table, code), next);
        for (size_t bit = 0; bit < own.head.kind.spare; bit++)
            top = _mm256_or_si256(
                top, _mm256_and_si256(spread(plane_at(&own, WFS_CODE_PLANES + bit, group)),
                                      _mm256_set1_epi8((char)(1 << bit))));
        _mm256_storeu_si256((void *)tops, top);
    }
    u->escape = escape;
}

VECTOR_TARGET static void join_halves(const uint8_t *tops, const uint8_t *lows, uint8_t *to,
                                      size_t count)
{
    for (size_t i = 0; i < count; i += WFS_GROUP) {
        __m256i low = _mm256_permute4x64_epi64(_mm256_loadu_si256((const void *)(lows + i)), 0xd8);
        __m256i top = _mm256_permute4x64_epi64(_mm256_loadu_si256((const void *)(tops + i)), 0xd8);
        __m256i turned[] = {_mm256_unpacklo_epi8(low, top), _mm256_unpackhi_epi8(low, top)};
        for (size_t k = 0; k < 2; k++)
            _mm256_storeu_si256(
                (void *)(to + 2 * i + k * sizeof(__m256i)),
                _mm256_or_si256(_mm256_srli_epi16(turned[k], 1), _mm256_slli_epi16(turned[k], 15)));
    }
}
#elif defined(__aarch64__)
/* A byte of all ones for each bit that is set in one HALF of a plane. */
INLINE uint8x16_t spread(uint32_t plane, size_t half)
{
    uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t bytes = vcombine_u8(vdup_n_u8(2 * half), vdup_n_u8(2 * half + 1));
    return vtstq_u8(vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(plane)), bytes), bits);
}

/* As with AVX2, but a vector holds half a group. */
static void find_tops_in_vectors(unpacking *u, size_t first, size_t count, uint8_t *restrict tops)
{
    const unpacking own = *u;
    const uint8_t *escape = own.escape;
    uint8x16_t zeros = vdupq_n_u8(0);
    uint8x16_t table = vcombine_u8(vld1_u8(u->head.exponents), vdup_n_u8(0));
    for (size_t group = first; group < first + count; group++) {
        for (size_t half = 0; half < 2; half++, tops += sizeof(table)) {
            uint8x16_t code = zeros;
            for (size_t plane = WFS_CODE_PLANES; plane-- > 0;)
                code = code + code - spread(plane_at(&own, plane, group), half);
            uint8x16_t escaped = vceqq_u8(code, vdupq_n_u8(WFS_ESCAPE));
            uint8x16_t counts = escaped & 1;
            counts += vextq_u8(zeros, counts, 16 - 1);
            counts += vextq_u8(zeros, counts, 16 - 2);
            counts += vextq_u8(zeros, counts, 16 - 4);
            counts += vextq_u8(zeros, counts, 16 - 8);
            uint8x16_t next = vqtbl1q_u8(vld1q_u8(escape), counts - 1);
            escape += vgetq_lane_u8(counts, 15);
            uint8x16_t top = vbslq_u8(escaped, next, vqtbl1q_u8(table, code));
            for (size_t bit = 0; bit < own.head.kind.spare; bit++)
                top |= spread(plane_at(&own, WFS_CODE_PLANES + bit, group), half) &
                       vdupq_n_u8((uint8_t)(1 << bit));
            vst1q_u8(tops, top);
        }
    }
    u->escape = escape;
}

static void join_halves(const uint8_t *tops, const uint8_t *lows, uint8_t *to, size_t count)
{
    for (size_t i = 0; i < count; i += sizeof(uint8x16_t)) {
        uint8x16_t low = vld1q_u8(lows + i);
        uint8x16_t top = vld1q_u8(tops + i);
        uint8x16x2_t bytes = {{vsriq_n_u8(top << 7, low, 1), vsriq_n_u8(low << 7, top, 1)}};
        vst2q_u8(to + 2 * i, bytes);
    }
}
#else
#define join_halves(...) abort()
#define find_tops_in_vectors find_tops
#endif

/* STRIDE parts the arrays of LOWS. */
INLINE void join(size_t width, const uint8_t *restrict tops, const uint8_t *restrict lows,
                 size_t stride, uint8_t *restrict to, size_t count)
{
    for (size_t i = 0; width == 1 && i < count; i++)
        to[i] = (uint8_t)(tops[i] >> 1 | tops[i] << 7);
    for (size_t i = 0; width == 2 && i < count; i++) {
        uint16_t turned = (uint16_t)(lows[i] | tops[i] << 8);
        turned = (uint16_t)(turned >> 1 | turned << 15);
        memcpy(to + 2 * i, &turned, sizeof(turned));
    }
    for (size_t i = 0; width == 4 && i < count; i++) {
        uint32_t turned = lows[i] | (uint32_t)lows[stride + i] << 8 |
                          (uint32_t)lows[2 * stride + i] << 16 | (uint32_t)tops[i] << 24;
        turned = turned >> 1 | turned << 31;
        memcpy(to + 4 * i, &turned, sizeof(turned));
    }
}

/* COUNT bytes from OFFSET among those of the groups. */
INLINE void unpack_groups(unpacking *u, size_t offset, uint8_t *to, size_t count, bool has_vectors)
{
    _Alignas(WFS_GROUP) uint8_t tops[STRETCH * WFS_GROUP] = {0};
    uint8_t edge[WFS_GROUP * sizeof(uint32_t)];
    size_t width = u->head.kind.width;
    size_t unit = WFS_GROUP * width;
    u->escape = u->block + u->parts.escapes + escapes_before(u, offset / unit);
    for (size_t n; count; offset += n, to += n, count -= n) {
        bool is_edge = offset % unit || count < unit;
        size_t groups = is_edge ? 1 : wfs_min(count / unit, STRETCH);
        (has_vectors ? find_tops_in_vectors : find_tops)(u, offset / unit, groups, tops);
        const uint8_t *lows = u->block + u->parts.lows + offset / unit * WFS_GROUP;
        if (has_vectors && width == 2)
            join_halves(tops, lows, is_edge ? edge : to, groups * WFS_GROUP);
        else
            join(width, tops, lows, u->parts.groups * WFS_GROUP, is_edge ? edge : to,
                 groups * WFS_GROUP);
        n = wfs_min(groups * unit - offset % unit, count);
        if (is_edge)
            memcpy(to, edge + offset % unit, n);
    }
}

INLINE void unpack_block(const uint8_t *block, size_t length, size_t offset, uint8_t *to,
                         size_t count, bool has_vectors)
{
    unpacking u = {block};
    memcpy(&u.head, block, sizeof(u.head));
    u.parts = wfs_block_parts_of(u.head.kind, length);
    size_t lead = u.head.kind.lead;
    size_t grouped = u.parts.groups * WFS_GROUP * u.head.kind.width;
    for (size_t n; count; offset += n, to += n, count -= n) {
        if (offset < lead) {
            n = wfs_min(lead - offset, count);
            memcpy(to, block + u.parts.loose + offset, n);
        } else if (offset < lead + grouped) {
            n = wfs_min(lead + grouped - offset, count);
            unpack_groups(&u, offset - lead, to, n, has_vectors);
        } else {
            n = count;
            memcpy(to, block + u.parts.loose + offset - grouped, n);
        }
    }
}

void wfs_block_unpack_baseline(const uint8_t *block, size_t length, size_t offset, uint8_t *to,
                               size_t count)
{
    unpack_block(block, length, offset, to, count, false);
}

VECTOR_TARGET static void unpack_in_vectors(const uint8_t *block, size_t length, size_t offset,
                                            uint8_t *to, size_t count)
{
    unpack_block(block, length, offset, to, count, true);
}

void wfs_block_unpack(const uint8_t *block, size_t length, size_t offset, uint8_t *to, size_t count)
{
    if (HAS_VECTOR_TARGET)
        unpack_in_vectors(block, length, offset, to, count);
    else
        wfs_block_unpack_baseline(block, length, offset, to, count);
}
