#include "ctl/commands/hashes.h"

#include <libgen.h>
#include <limits.h>
#include <nettle/sha2.h>
#include <stdio.h>

#include "base/path.h"
#include "ctl/output.h"
#include "format/files/file_name.h"
#include "source/source.h"

#define HEX_DIGITS (2 * (size_t)SHA256_DIGEST_SIZE)
#define WINDOW WFS_MIB
/* A snapshot's link, the repository's blob, the cache's shared one, and some of the user's own. */
#define MAX_LINKS 8

typedef struct blob {
    wfs_stamp stamp;
    char hash[HEX_DIGITS];
} blob;

void wfs_hashes_clear(wfs_hashes *hashes)
{
    wfs_table_clear(&hashes->verdicts);
    wfs_pool_clear(&hashes->pool);
}

/* Only a name directly under blobs/ counts: the cache's shared blobs, a level down, are named by a
 * hash of another kind. */
static bool find_hash(const char *path, char hash[HEX_DIGITS])
{
    WFS_AUTOFREE char *at = strdup(path);
    for (int links = 0; at && links < MAX_LINKS; links++) {
        char target[PATH_MAX] = "";
        char real[PATH_MAX];
        bool is_link = readlink(at, target, sizeof(target) - 1) > 0;
        const char *name = wfs_path_name(at);
        size_t length = strlen(name);
        bool is_ollama = wfs_ollama_is_blob(name);
        bool is_hash =
            is_ollama || (length == HEX_DIGITS && strspn(name, "0123456789abcdef") == length);
        if (is_hash)
            memcpy(hash, name + length - HEX_DIGITS, HEX_DIGITS);
        if (!realpath(dirname(at), real))
            return false;
        if (is_ollama || (is_hash && wfs_has_suffix(real, "/blobs")))
            return true;
        free(at);
        at = !is_link ? NULL : *target == '/' ? strdup(target) : wfs_format("%s/%s", real, target);
    }
    return false;
}

static int compute(wfs_source *source, char hash[HEX_DIGITS + 1], wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    WFS_AUTOFREE uint8_t *window = malloc(WINDOW);
    uint64_t size = wfs_source_size(source);
    struct sha256_ctx context;
    if (!window)
        return wfs_fail_memory(error);
    sha256_init(&context);
    for (uint64_t at = 0; at < size; at += WINDOW) {
        if (at % (16 * WINDOW) == 0)
            wfs_bar_draw(&bar, at, size);
        WFS_TRY(wfs_source_read(source, at, window, wfs_min(WINDOW, size - at), error));
        sha256_update(&context, wfs_min(WINDOW, size - at), window);
    }
    sha256_digest(&context, SHA256_DIGEST_SIZE, window);
    for (size_t i = 0; i < SHA256_DIGEST_SIZE; i++)
        snprintf(hash + 2 * i, 3, "%02x", window[i]);
    return 0;
}

int wfs_hashes_check(wfs_hashes *hashes, const char *path, wfs_hashed *hashed, wfs_error *error)
{
    blob b;
    *hashed = WFS_HAS_NO_HASH;
    if (!find_hash(path, b.hash))
        return 0;
    *hashed = WFS_HASHED_NOW;
    WFS_AUTOPTR(wfs_source) source = wfs_source_find(path, error);
    if (!source)
        return wfs_fail_with(error, error);
    b.stamp = *wfs_source_stamp(source);
    uint32_t matches = wfs_table_get(&hashes->verdicts, (const char *)&b, sizeof(b));
    if (matches == WFS_ABSENT) {
        char found[HEX_DIGITS + 1];
        WFS_TRY(wfs_source_hold(source, error));
        int result = compute(source, found, error);
        wfs_source_release(source);
        WFS_TRY(result);
        matches = memcmp(found, b.hash, HEX_DIGITS) == 0;
        const char *key = wfs_pool_copy(&hashes->pool, &b, sizeof(b));
        if (!key || !wfs_table_set(&hashes->verdicts, key, sizeof(b), matches))
            return wfs_fail_memory(error);
    } else {
        *hashed = WFS_HASHED_BEFORE;
    }
    return matches ? 0
                   : wfs_fail(error, EIO,
                              "%s: its SHA-256 is not %.*s, which its blob is named after; delete "
                              "the blob, and download it again",
                              path, (int)HEX_DIGITS, b.hash);
}
