/* The cache's directory, $XDG_CACHE_HOME/weightfs/remote, which only its user can enter.
 *
 * A file's name is a SHA-256 of what it holds a copy of, so no key or credential reaches a name.
 * Its last use is the mtime of the empty NAME.used, or without one its own: whoever has a copy's
 * descriptor would take a new time on the copy itself for a write. Names are made, changed and
 * removed under the directory's flock. Nothing here fails a load: what cannot be cached is not. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/text.h"

/* A read lock on this byte keeps a file from being dropped. */
#define WFS_CACHE_IN_USE_BYTE ((off_t)INT64_MAX - 1)

/* 64 hexadecimal digits. */
typedef struct wfs_digest {
    char text[65];
} wfs_digest;

wfs_digest wfs_digest_of(const void *bytes, size_t length);
wfs_digest wfs_digest_from_bytes(const uint8_t bytes[32]);

/* It need not exist. The caller frees it; NULL if there is no home, or no memory. */
char *wfs_cache_path(void);

/* The directory, made if need be, and locked until it is cleared. */
typedef struct wfs_cache_lock {
    int fd; /* -1 if there is no directory that is the user's alone */
} wfs_cache_lock;

wfs_cache_lock wfs_cache_lock_take(void);
void wfs_cache_lock_clear(wfs_cache_lock *lock);

/* Marks the file NAME as used just now. */
void wfs_cache_mark_use(const wfs_cache_lock *lock, const char *name);

/* Whether BYTES more may be written under LIMIT, for which the least recently used files are
 * dropped. Room is taken in portions, so each process may pass the limit by one of those. */
bool wfs_cache_reserve(uint64_t limit, uint64_t bytes);

typedef struct wfs_cache_usage {
    uint64_t bytes;
    uint64_t files;
    uint64_t limit; /* with WFS_CACHE_LIMIT_AUTO worked out */
} wfs_cache_usage;

wfs_cache_usage wfs_cache_measure(uint64_t limit);

/* Small documents, such as a repository's listing, which are kept whole or not at all. */
void wfs_cache_put_document(uint64_t limit, const char *key, const char *text);
/* The caller frees it. NULL if there is none. */
char *wfs_cache_get_document(uint64_t limit, const char *key);
