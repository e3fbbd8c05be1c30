/* A packed file: a head, the offset of each block and of the end, and the blocks. */
#pragma once

#include "base/size.h"
#include "core/decode/extent.h"
#include "core/decode/packed_block.h"

#define WFS_PACKED_MAGIC "WFSPACKD"
#define WFS_PACKED_VERSION 1

typedef struct wfs_packed_head {
    char magic[8];
    uint64_t version;
    uint64_t size;     /* of the original */
    uint64_t inverted; /* the same, with every bit flipped */
} wfs_packed_head;

/* Where the file has the offset of block NUMBER. */
static inline uint64_t wfs_packed_entry(uint64_t number)
{
    return sizeof(wfs_packed_head) + number * sizeof(uint64_t);
}

static inline uint64_t wfs_packed_blocks(uint64_t size)
{
    return wfs_divide_up(size, WFS_BLOCK);
}

static inline wfs_extent wfs_packed_original(uint64_t size)
{
    return (wfs_extent){.size = size, .coding = {WFS_SPELT_PACKED, .outer_size = size}};
}

/* Checks the head and the length of a packed file, and gives all of its original. */
int wfs_packed_open(wfs_source *source, wfs_extent *original, wfs_error *error);

/* What one thread keeps between reads. Zero will do. */
typedef struct wfs_unpacker {
    /* May point BYTES at LENGTH of the file's, which last until its next call. Or NULL. */
    int (*fetch)(void *context, wfs_source *source, uint64_t offset, size_t length,
                 const uint8_t **bytes, wfs_error *error);
    void *context;
    /* The block that was read last, for the small reads that follow in it. */
    const wfs_source *source; /* which outlives this */
    uint64_t number;
    size_t length;
    uint8_t *block;
} wfs_unpacker;

/* The most blocks that are fetched at once. */
#define WFS_PACKED_BATCH 31

void wfs_unpacker_clear(wfs_unpacker *unpacker);
/* Reads from a packed extent, and verifies each block that is touched. UNPACKER may be NULL. */
int wfs_packed_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_unpacker *unpacker, wfs_error *error);
