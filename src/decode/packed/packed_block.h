/* One block of a packed file, which weightfs(5) specifies.
 *
 * Each float is rotated left by one bit, which puts its exponent at the top. The block's seven
 * commonest exponents take three bits, and the others a byte more. All other bits stay as they are.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes of the original in each block but the last. */
#define WFS_BLOCK 65536
/* Elements that share a word of each plane. */
#define WFS_GROUP 32
#define WFS_CODE_PLANES 3
#define WFS_ESCAPE 7

/* What a block is taken to hold. Any bytes survive any of them; the right one makes them small. */
typedef struct wfs_block_kind {
    uint8_t width; /* of an element: 1, 2 or 4; 0 if the block is stored as it is */
    uint8_t spare; /* bits of the top byte that are not the exponent's: at most 4 */
    uint8_t lead;  /* bytes before the first element, fewer than its width */
} wfs_block_kind;

typedef struct wfs_block_head {
    uint64_t sums[2];
    wfs_block_kind kind;
    uint8_t zeros[5];
    uint8_t exponents[WFS_ESCAPE + 1]; /* each as a top byte; the last is 0 */
} wfs_block_head;

#define WFS_MAX_BLOCK (sizeof(wfs_block_head) + WFS_BLOCK)
/* A buffer for a block: whole vectors are read at its end. */
#define WFS_BLOCK_ROOM (WFS_MAX_BLOCK + 64)

/* Where the parts of a block start, in bytes from its head. */
typedef struct wfs_block_parts {
    size_t groups;
    size_t lows; /* an array for each byte of an element but the top one */
    size_t planes;
    size_t loose; /* the bytes before the first group, then those after the last */
    size_t escapes;
} wfs_block_parts;

/* For the decoder on a GPU too. */
#ifdef __CUDACC__
#define WFS_BOTH_DECODERS static inline __device__
#else
#define WFS_BOTH_DECODERS static inline
#endif

WFS_BOTH_DECODERS bool wfs_block_size_is_possible(uint64_t size)
{
    return size >= sizeof(wfs_block_head) && size <= WFS_MAX_BLOCK && size % sizeof(uint64_t) == 0;
}

WFS_BOTH_DECODERS bool wfs_block_head_is_known(const wfs_block_head *head)
{
    wfs_block_kind kind = head->kind;
    unsigned unused = head->exponents[WFS_ESCAPE];
    for (size_t i = 0; i < sizeof(head->zeros); i++)
        unused |= head->zeros[i];
    return !unused && kind.width <= 4 && kind.width != 3 && kind.spare <= 4 &&
           (!kind.lead || kind.lead < kind.width);
}

/* KIND is sound, and LENGTH is that of the original. */
WFS_BOTH_DECODERS wfs_block_parts wfs_block_parts_of(wfs_block_kind kind, size_t length)
{
    wfs_block_parts parts;
    parts.groups =
        kind.width && length > kind.lead ? (length - kind.lead) / kind.width / WFS_GROUP : 0;
    parts.lows = sizeof(wfs_block_head);
    parts.planes = parts.lows + parts.groups * WFS_GROUP * (kind.width - 1u);
    parts.loose = parts.planes + parts.groups * sizeof(uint32_t) * (WFS_CODE_PLANES + kind.spare);
    parts.escapes = parts.loose + length - parts.groups * WFS_GROUP * kind.width;
    return parts;
}

/* Of a block of SIZE bytes. SEED stands for its file and its place there: see wfs_packed_seed. */
void wfs_block_sum(const uint8_t *block, size_t size, uint64_t seed, uint64_t sums[2]);

/* Makes a block of LENGTH BYTES, stored unless KIND saves 5%, and returns its size. */
size_t wfs_block_pack(const uint8_t *bytes, size_t length, wfs_block_kind kind, uint64_t seed,
                      uint8_t *block);

/* Why SIZE bytes from anywhere are not the block of SEED with LENGTH bytes in it; NULL if they are.
 */
const char *wfs_block_check(const uint8_t *block, size_t size, uint64_t seed, size_t length);
/* The size that the codes give to a block of at most AVAILABLE bytes; 0 if there is none. */
size_t wfs_block_measure(const uint8_t *block, size_t available, size_t length);
/* Gives COUNT bytes from OFFSET in a block that has been checked. */
void wfs_block_unpack(const uint8_t *block, size_t length, size_t offset, uint8_t *to,
                      size_t count);
/* The same with the instructions that every processor has. */
void wfs_block_unpack_baseline(const uint8_t *block, size_t length, size_t offset, uint8_t *to,
                               size_t count);
