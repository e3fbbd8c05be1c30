/* The files and subdirectories of one directory. */
#pragma once

#include "base/pool.h"
#include "format/files/dirent.h"

/* Owns all that it points to. Zero is an empty listing. */
typedef struct wfs_listing {
    wfs_store *store;
    const char *directory; /* a real path */
    wfs_dirent self;
    wfs_dirent *entries; /* sorted by name; devices, sockets and FIFOs are left out */
    size_t count;
    wfs_pool pool;
} wfs_listing;

/* With the scope's `only`, it lists just what bears on that file. */
int wfs_listing_read(wfs_listing *listing, const char *directory, const wfs_scope *scope,
                     wfs_error *error);
void wfs_listing_clear(wfs_listing *listing);
const wfs_dirent *wfs_listing_find(const wfs_listing *listing, const char *name);
/* The entry that stands for the packed file NAME, under its original's name; or NULL. */
const wfs_dirent *wfs_listing_find_original(const wfs_listing *listing, const char *name);
