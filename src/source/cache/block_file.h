/* The cache's copy of one version of an object, shared between processes.
 *
 * DIGEST.partial is a sparse file with the object's bytes in their places, followed by the record:
 * a byte for each block, which is set once the block is on the disk. They are one file, so neither
 * can be lost without the other. When every block is recorded, the file is renamed to DIGEST and
 * loses its record, which leaves an ordinary copy.
 *
 * Whoever fetches a block first claims it, by locking its byte of the record, and keeps the claim
 * until it has recorded the block. The kernel releases the claims of a process that is killed.
 *
 * Any thread may call these at any time, but claims belong to the wfs_block_file and not to a
 * thread, so its user must not claim a block twice. */
#pragma once

#include "base/size.h"
#include "source/cache/directory.h"

/* The least that is fetched: a header costs little more than the round trip. */
#define WFS_BLOCK_SIZE (256 * WFS_KIB)

typedef struct wfs_block_file {
    int reader;    /* -1 if the object is not cached */
    int writer;    /* holds the claims; -1 if nothing can be added */
    bool is_whole; /* when it was opened */
    uint64_t size;
    wfs_digest name;
} wfs_block_file;

#define WFS_NO_BLOCK_FILE ((wfs_block_file){.reader = -1, .writer = -1})

wfs_block_file wfs_block_file_open(const wfs_digest *name, uint64_t size);
void wfs_block_file_close(wfs_block_file *file);

typedef enum wfs_claim {
    WFS_CLAIM_GRANTED,
    WFS_CLAIM_NEEDLESS,   /* the block is there */
    WFS_CLAIM_TAKEN,      /* another is fetching it */
    WFS_CLAIM_IMPOSSIBLE, /* it cannot be cached */
} wfs_claim;

/* Never waits. */
wfs_claim wfs_block_file_claim(const wfs_block_file *file, size_t block);
void wfs_block_file_unclaim(const wfs_block_file *file, size_t first, size_t count);

/* Writes claimed blocks. They can be read at once, but are not safe until the file is flushed. */
bool wfs_block_file_write(const wfs_block_file *file, size_t first, const void *bytes,
                          size_t length);
bool wfs_block_file_flush(const wfs_block_file *file);
/* Records claimed blocks that were written before a flush that succeeded. */
void wfs_block_file_record(const wfs_block_file *file, size_t first, size_t count);
/* Makes it an ordinary copy, if every block is recorded. */
void wfs_block_file_finish(const wfs_block_file *file);

/* False if the disk fails, or the file has been cut short. */
bool wfs_block_file_read(const wfs_block_file *file, uint64_t offset, void *to, size_t length);
