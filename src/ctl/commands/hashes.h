/* Compares the blobs of a Hugging Face cache or an Ollama store with the SHA-256 in their names,
 * and the large files of the Hub with the one in its listing. */
#pragma once

#include "base/error.h"
#include "base/hash.h"
#include "base/pool.h"
#include "source/store.h"

/* Remembers each blob, so that it is read once however many links lead to it. Zero is ready. */
typedef struct wfs_hashes {
    wfs_table verdicts;
    wfs_pool pool;
} wfs_hashes;

typedef enum wfs_hashed {
    WFS_HAS_NO_HASH,
    WFS_HASHED_NOW,
    WFS_HASHED_BEFORE,
} wfs_hashed;

void wfs_hashes_clear(wfs_hashes *hashes);
/* PATH is a blob, a link to one, or any other file. Fails if the blob is not what its name says. */
int wfs_hashes_check(wfs_hashes *hashes, wfs_store *store, const char *path, wfs_hashed *hashed,
                     wfs_error *error);
