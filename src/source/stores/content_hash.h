/* Comparing a file's content with the hash that its store has given. */
#pragma once

#include <nettle/sha1.h>
#include <nettle/sha2.h>

#include "source/stores/files.h"

typedef struct wfs_content_hash {
    bool is_sha1;
    struct sha1_ctx sha1;
    struct sha256_ctx sha256;
} wfs_content_hash;

/* Whether FILE's version is a hash of its content, as the functions below need. */
bool wfs_has_content_hash(const wfs_remote_file *file);

void wfs_content_hash_start(wfs_content_hash *hash, const wfs_remote_file *file);
void wfs_content_hash_add(wfs_content_hash *hash, const void *bytes, size_t length);
/* Ends the hash. */
bool wfs_content_hash_matches(wfs_content_hash *hash, const wfs_remote_file *file);
