/* A packed file: a head, the offset of each block and of the end, and the blocks.
 *
 * Version 2 has a longer head, with a digest of the original. Every block's checksum starts from
 * that, so no part of another file passes for a part of this one. weightfs(5) specifies both. */
#pragma once

#include "base/size.h"
#include "decode/extent_type.h"
#include "decode/packed/packed_block.h"
#include "source/source.h"

#define WFS_PACKED_MAGIC "WFSPACKD"
#define WFS_PACKED_VERSION 2
#define WFS_PACKED_DIGEST_SIZE 32
/* The file needs a base, and only difference.h reads it. */
#define WFS_PACKED_DIFFERENCE 1

typedef struct wfs_packed_head {
    char magic[8];
    uint64_t version;
    uint64_t size;     /* of the original */
    uint64_t inverted; /* the same, with every bit flipped */
    /* The head of version 1 ends here. */
    uint64_t flags; /* WFS_PACKED_DIFFERENCE, or none */
    uint8_t digest[WFS_PACKED_DIGEST_SIZE];
    uint64_t crc; /* of all before it */
} wfs_packed_head;

/* Where the file of EXTENT has the offset of block NUMBER. */
static inline uint64_t wfs_packed_entry(const wfs_extent *extent, uint64_t number)
{
    return extent->coding.length + number * sizeof(uint64_t);
}

/* False for version 1. */
static inline bool wfs_packed_is_salted(const wfs_extent *extent)
{
    return extent->coding.length == sizeof(wfs_packed_head);
}

/* What the checksum of block NUMBER starts from. */
static inline uint64_t wfs_packed_seed(const wfs_extent *extent, uint64_t number)
{
    return extent->crc + number + 1;
}

/* The bytes of the original in block NUMBER. */
static inline size_t wfs_packed_length(const wfs_extent *extent, uint64_t number)
{
    return wfs_min(extent->coding.outer_size - number * WFS_BLOCK, WFS_BLOCK);
}

static inline uint64_t wfs_packed_blocks(uint64_t size)
{
    return wfs_divide_up(size, WFS_BLOCK);
}

/* The head of a new file. */
wfs_packed_head wfs_packed_head_new(uint64_t size, uint64_t flags,
                                    const uint8_t digest[WFS_PACKED_DIGEST_SIZE]);
/* All of the original of a file that has HEAD. */
wfs_extent wfs_packed_original(const wfs_packed_head *head);

/* Whether a packed extent from anywhere can safely be read from a file of FILE_SIZE. */
bool wfs_packed_is_sound(const wfs_extent *extent, uint64_t file_size);

/* Fails unless the table's last entry, at LAST, is the length of SOURCE. */
int wfs_packed_check_length(wfs_source *source, uint64_t last, wfs_error *error);
/* Checks the head and the length of a packed file, and gives all of its original. */
int wfs_packed_open(wfs_source *source, wfs_extent *original, wfs_error *error);

/* The same for one that may be cut short or have a damaged head: its blocks will tell. */
int wfs_packed_open_damaged(wfs_source *source, wfs_extent *original, wfs_error *error);

/* What one thread keeps between reads. Zero will do. */
typedef struct wfs_unpacker {
    /* May point BYTES at LENGTH of the file's, which last until its next call. Or NULL. */
    int (*fetch)(void *context, wfs_source *source, uint64_t offset, size_t length,
                 const uint8_t **bytes, wfs_error *error);
    void *context;
    /* The block that was read last, for the small reads that follow in it. */
    const wfs_source *source; /* which outlives this */
    uint64_t seed;
    size_t length;
    uint8_t *block;
} wfs_unpacker;

/* The most blocks that are fetched at once. */
#define WFS_PACKED_BATCH 31

void wfs_unpacker_clear(wfs_unpacker *unpacker);
/* Reads from a packed extent, and verifies each block that is touched. UNPACKER may be NULL. */
int wfs_packed_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_unpacker *unpacker, wfs_error *error);
