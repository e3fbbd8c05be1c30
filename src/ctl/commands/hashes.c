#include "ctl/commands/hashes.h"

#include <libgen.h>
#include <limits.h>

#include "base/path.h"
#include "ctl/output.h"
#include "format/files/file_name.h"
#include "source/cache/handover.h"
#include "source/stores/content_hash.h"
#include "source/stores/remote_store.h"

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
        if (!is_link)
            return false;
        free(at);
        at = *target == '/' ? strdup(target) : wfs_format("%s/%s", real, target);
    }
    return false;
}

/* Leaves ENTRY's file without a version if PATH has no SHA-256. A local file has no more than that.
 */
static int find_entry(wfs_store *store, const char *path, wfs_remote_entry *entry, wfs_error *error)
{
    *entry = (wfs_remote_entry){.file.version_kind = WFS_VERSION_SHA256};
    if (!store) {
        if (!find_hash(path, entry->file.version))
            entry->file.version[0] = '\0';
        return 0;
    }
    wfs_file_status status = wfs_store_look(store, path, ".", NULL, NULL);
    if (status.error)
        return wfs_store_explain(store, path, status.error, error);
    if (S_ISREG(status.mode))
        WFS_TRY(wfs_remote_store_entry(store, path, &status.stamp, entry, error));
    if (entry->file.version_kind != WFS_VERSION_SHA256)
        entry->file.version[0] = '\0';
    return 0;
}

static int compare(wfs_source *source, const wfs_remote_file *file, uint32_t *matches,
                   wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    WFS_AUTOFREE uint8_t *window = malloc(WINDOW);
    uint64_t size = wfs_source_size(source);
    wfs_content_hash hash;
    if (!window)
        return wfs_fail_memory(error);
    wfs_content_hash_start(&hash, file);
    wfs_source_announce(source, 0, size);
    for (uint64_t at = 0; at < size; at += WINDOW) {
        if (at % (16 * WINDOW) == 0)
            wfs_bar_draw(&bar, at, size);
        WFS_TRY(wfs_source_read(source, at, window, wfs_min(WINDOW, size - at), error));
        wfs_content_hash_add(&hash, window, wfs_min(WINDOW, size - at));
    }
    *matches = wfs_content_hash_matches(&hash, file);
    return 0;
}

static int fail_differs(const char *path, const wfs_remote_entry *entry, wfs_error *error)
{
    if (!entry->site)
        return wfs_fail(error, EIO,
                        "%s: its SHA-256 is not %s, which its blob is named after; delete "
                        "the blob, and download it again",
                        path, entry->file.version);
    wfs_cache_drop(&entry->identity);
    return wfs_fail(error, EIO,
                    "%s: its SHA-256 is not %s, which the Hub gives; delete any blob of that name "
                    "in %s, and try again",
                    path, entry->file.version, entry->site->folder.path);
}

int wfs_hashes_check(wfs_hashes *hashes, wfs_store *store, const char *path, wfs_hashed *hashed,
                     wfs_error *error)
{
    wfs_remote_entry entry;
    *hashed = WFS_HASHED_NOW;
    WFS_TRY(find_entry(store, path, &entry, error));
    if (!*entry.file.version) {
        *hashed = WFS_HAS_NO_HASH;
        return 0;
    }
    WFS_AUTOPTR(wfs_source) source = wfs_store_find(store, path, error);
    if (!source)
        return wfs_fail_with(error, error);
    blob b = {*wfs_source_stamp(source)};
    memcpy(b.hash, entry.file.version, HEX_DIGITS);
    uint32_t matches = wfs_table_get(&hashes->verdicts, (const char *)&b, sizeof(b));
    if (matches == WFS_ABSENT) {
        WFS_TRY(wfs_source_hold(source, error));
        int result = compare(source, &entry.file, &matches, error);
        wfs_source_release(source);
        WFS_TRY(result);
        const char *key = wfs_pool_copy(&hashes->pool, &b, sizeof(b));
        if (!key || !wfs_table_set(&hashes->verdicts, key, sizeof(b), matches))
            return wfs_fail_memory(error);
    } else {
        *hashed = WFS_HASHED_BEFORE;
    }
    return matches ? 0 : fail_differs(path, &entry, error);
}
