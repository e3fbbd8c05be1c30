#include "source/stores/content_hash.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <stdio.h>
#include <string.h>

bool wfs_has_content_hash(const wfs_remote_file *file)
{
    return file->version_kind == WFS_VERSION_SHA256 || file->version_kind == WFS_VERSION_GIT_BLOB;
}

void wfs_content_hash_start(wfs_content_hash *hash, const wfs_remote_file *file)
{
    hash->is_sha1 = strlen(file->version) == 2 * (size_t)SHA1_DIGEST_SIZE;
    sha1_init(&hash->sha1);
    sha256_init(&hash->sha256);
    if (file->version_kind != WFS_VERSION_GIT_BLOB)
        return;
    char prefix[32];
    snprintf(prefix, sizeof(prefix), "blob %" PRIu64, file->size);
    wfs_content_hash_add(hash, prefix, strlen(prefix) + 1);
}

void wfs_content_hash_add(wfs_content_hash *hash, const void *bytes, size_t length)
{
    if (hash->is_sha1)
        sha1_update(&hash->sha1, length, bytes);
    else
        sha256_update(&hash->sha256, length, bytes);
}

bool wfs_content_hash_matches(wfs_content_hash *hash, const wfs_remote_file *file)
{
    uint8_t sum[SHA256_DIGEST_SIZE];
    char text[2 * SHA256_DIGEST_SIZE + 1] = "";
    if (hash->is_sha1)
        sha1_digest(&hash->sha1, SHA1_DIGEST_SIZE, sum);
    else
        sha256_digest(&hash->sha256, SHA256_DIGEST_SIZE, sum);
    base16_encode_update(text, hash->is_sha1 ? SHA1_DIGEST_SIZE : SHA256_DIGEST_SIZE, sum);
    return strcmp(text, file->version) == 0;
}
