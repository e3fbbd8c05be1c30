/* Decoded bytes that would be costly to make again, dropped least recently used first.
 *
 * There is one cache in a process, because the memory that it bounds is the process's: a budget for
 * each source would grow with the number of files. An entry ends at the latest with its source,
 * of which the cache knows only the address.
 *
 * The cache owns every entry. One lock guards them all, and is not held while one is filled. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/size.h"

/* Holds the largest tensor of most models. Entries that are in use may come on top of it. */
#define WFS_CACHE_BUDGET (512 * WFS_MIB)

#define WFS_MAX_CACHE_KEY 224

typedef struct wfs_cache_entry wfs_cache_entry;

typedef struct wfs_recipe {
    const void *source;
    const void *key; /* with `part`, tells the entries of a source apart; has no padding */
    size_t key_length;
    uint64_t part;
    size_t size;  /* of the bytes, which start as zeros */
    size_t extra; /* the most memory that the bytes may come to point to */
    int (*fill)(void *context, void *bytes, wfs_error *error); /* or NULL */
    void (*clear)(void *bytes);                                /* or NULL */
    void *context;
} wfs_recipe;

/* Finds the entry or makes it. Of several threads that want one, one fills it and the rest wait. */
int wfs_cache_get(const wfs_recipe *recipe, wfs_cache_entry **entry, wfs_error *error);
bool wfs_cache_has(const wfs_recipe *recipe);
/* Valid until the entry is released. */
void *wfs_cache_bytes(wfs_cache_entry *entry);
void wfs_cache_release(wfs_cache_entry *entry);
WFS_DEFINE_AUTOPTR(wfs_cache_entry, wfs_cache_release)

/* Drops the entries of a source that nobody reads any more. */
void wfs_cache_forget(const void *source);
