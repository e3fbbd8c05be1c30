/* A block of changes: for each, a byte that counts the elements that stay, and the new element. */
#include <string.h>
#include <xxhash.h>
/* Where the library has it, this makes XXH3_64bits use the processor's widest vectors. */
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "decode/packed/difference.h"

/* Where any other block has its width, which no decoder of those accepts. */
#define CHANGES 128
/* This many elements stay, and no new one follows. */
#define LONG_GAP UINT8_MAX

typedef struct changes_head {
    uint64_t sums[2];
    uint8_t marker;
    uint8_t width;
    uint16_t zeros;
    uint32_t length; /* of the changes */
    uint64_t tag;
} changes_head;
_Static_assert(sizeof(changes_head) == sizeof(wfs_block_head), "all blocks have one size of head");

uint64_t wfs_block_tag(const uint8_t *bytes, size_t length)
{
    return XXH3_64bits(bytes, length);
}

bool wfs_block_is_changes(const uint8_t *block)
{
    return block[offsetof(changes_head, marker)] == CHANGES;
}

/* The first byte from AT on in which the two differ, or LENGTH. */
static size_t find_change(const uint8_t *bytes, const uint8_t *base, size_t at, size_t length)
{
    while (at + sizeof(uint64_t) <= length && memcmp(bytes + at, base + at, sizeof(uint64_t)) == 0)
        at += sizeof(uint64_t);
    while (at < length && bytes[at] == base[at])
        at++;
    return at;
}

/* Returns the size of the block, which lacks its tag and its sums; or 0 unless that is below LIMIT.
 */
static size_t encode(const uint8_t *bytes, const uint8_t *base, size_t length, size_t width,
                     size_t limit, uint8_t *block)
{
    size_t end = sizeof(changes_head);
    for (size_t at = 0, next; (next = find_change(bytes, base, at, length)) < length;) {
        size_t gap = (next - at) >> __builtin_ctzl(width);
        if (end + gap / LONG_GAP + 1 + width >= limit)
            return 0;
        at += gap * width;
        for (; gap >= LONG_GAP; gap -= LONG_GAP)
            block[end++] = LONG_GAP;
        block[end++] = (uint8_t)gap;
        for (size_t i = 0; i < width; i++)
            block[end++] = bytes[at++];
    }
    changes_head head = {
        .marker = CHANGES, (uint8_t)width, .length = (uint32_t)(end - sizeof(head))};
    size_t size = wfs_round_up(end, sizeof(uint64_t));
    memcpy(block, &head, sizeof(head));
    memset(block + end, 0, size - end);
    return size < limit ? size : 0;
}

size_t wfs_block_pack_against(const uint8_t *bytes, const uint8_t *base, size_t length,
                              size_t width, wfs_block_kind kind, uint64_t seed, uint8_t *block,
                              uint8_t *spare)
{
    uint32_t changed = 0;
    for (size_t i = 0; i < length; i++)
        changed += bytes[i] != base[i];
    size_t best = WFS_MAX_BLOCK;
    if (2 * (size_t)changed + length / LONG_GAP + sizeof(uint64_t) >= length / WFS_LEAST_SHARE)
        best = wfs_block_pack(bytes, length, kind, seed, block);
    /* A small step changes only the lowest byte of an element. */
    const size_t widths[] = {1, width};
    size_t size = 0;
    for (size_t i = 0; i < 1U + (width > 1); i++) {
        if (changed + changed / widths[i] >= best)
            continue;
        size_t found = encode(bytes, base, length, widths[i], best, spare);
        if (found)
            memcpy(block, spare, size = best = found);
    }
    if (!size)
        return best;
    uint64_t tag = wfs_block_tag(base, length);
    uint64_t sums[2];
    memcpy(block + offsetof(changes_head, tag), &tag, sizeof(tag));
    wfs_block_sum(block, size, seed, sums);
    memcpy(block, sums, sizeof(sums));
    return size;
}

/* Whether the changes fit LENGTH bytes. They are made to BYTES, unless that is NULL. */
static bool walk(const uint8_t *block, const changes_head *head, uint8_t *bytes, size_t length)
{
    const uint8_t *next = block + sizeof(*head);
    const uint8_t *end = next + head->length;
    size_t width = head->width;
    for (size_t at = 0; next < end;) {
        uint8_t gap = *next++;
        at += gap * width;
        if (gap == LONG_GAP)
            continue;
        if (width > (size_t)(end - next) || at + width > length)
            return false;
        if (bytes && width == sizeof(uint16_t))
            memcpy(bytes + at, next, sizeof(uint16_t)); /* the usual case, without a call */
        else if (bytes)
            memcpy(bytes + at, next, width);
        at += width;
        next += width;
    }
    return true;
}

const char *wfs_changes_check(const uint8_t *block, size_t size, uint64_t seed, size_t length)
{
    changes_head head;
    uint64_t sums[2];
    memcpy(&head, block, sizeof(head));
    wfs_block_sum(block, size, seed, sums);
    if (memcmp(sums, head.sums, sizeof(sums)) != 0)
        return "its checksum is wrong";
    if (head.zeros || __builtin_popcount(head.width) != 1 || head.width > sizeof(uint64_t))
        return "its kind is unknown";
    if (wfs_round_up(sizeof(head) + head.length, sizeof(uint64_t)) != size ||
        !walk(block, &head, NULL, length))
        return "its size does not fit its changes";
    return NULL;
}

bool wfs_changes_apply(const uint8_t *block, uint8_t *bytes, size_t length)
{
    changes_head head;
    memcpy(&head, block, sizeof(head));
    return wfs_block_tag(bytes, length) == head.tag && walk(block, &head, bytes, length);
}
