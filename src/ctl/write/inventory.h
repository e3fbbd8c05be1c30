/* All that lies below a path, with links followed, and whether it is still the same. */
#pragma once

#include "source/store.h"

/* Equal for the names of one file, for as long as that is unchanged. It has no padding. */
typedef struct wfs_file_identity {
    wfs_stamp stamp;
    /* For a file with one link, a hash of its real path: some file systems repeat inode numbers. */
    uint64_t place;
} wfs_file_identity;

typedef struct wfs_item {
    char *path;        /* absolute, or a real path in the store */
    const char *below; /* the end of that: its path from the top, or its name if it is the top */
    mode_t mode;
    wfs_file_identity identity; /* of a regular file */
    size_t first;               /* the first item that is the same file, which may be this one */
    int problem;     /* an errno, if it is no regular file or directory that can be read */
    const char *why; /* or NULL, if the errno says it */
} wfs_item;

/* Owns its strings, but for `skipped`. Zero may be cleared. */
typedef struct wfs_inventory {
    wfs_store *store; /* NULL for local files */
    char *top;
    const char *skipped; /* a directory that is left out */
    wfs_item *items; /* by name, each directory before its contents; not a directory at the top */
    size_t count;
} wfs_inventory;

void wfs_inventory_clear(wfs_inventory *inventory);
/* PATH is a directory, a file, an id in the Hub's cache, or a URL. */
int wfs_inventory_take(wfs_inventory *inventory, const char *path, const char *skipped,
                       wfs_error *error);
/* Looks again, and fails with the first item that has been added, removed, replaced or changed. */
int wfs_inventory_verify(const wfs_inventory *inventory, wfs_error *error);
/* Whether anything has the name PATH, which is like an item's. */
bool wfs_inventory_has(const wfs_inventory *inventory, const char *path);
/* Fails with the item's problem, if it has one. */
int wfs_item_check(const wfs_item *item, wfs_error *error);
