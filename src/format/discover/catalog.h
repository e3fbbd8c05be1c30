/* The checkpoints of one directory, found from file names and indexes without parsing any. */
#pragma once

#include "format/discover/fileset.h"

/* Owns all that it points to. Zero is an empty catalog. */
typedef struct wfs_catalog {
    wfs_listing listing;
    wfs_fileset **filesets; /* sorted by name; no name is also a subdirectory's */
    size_t count;
    bool provisional; /* some file could not be read, which may pass */
} wfs_catalog;

void wfs_catalog_clear(wfs_catalog *catalog);
/* Whether building from LISTING would give the same catalog. */
bool wfs_catalog_is_current(const wfs_catalog *catalog, const wfs_listing *listing,
                            const wfs_scope *scope);

/* These return an index into `filesets`, or a negated errno. */
ptrdiff_t wfs_catalog_find(const wfs_catalog *catalog, const char *name);
/* The checkpoint that the file NAME belongs to, or else the one that has that name. */
ptrdiff_t wfs_catalog_owner(const wfs_catalog *catalog, const char *name, wfs_error *error);
/* The directory's one model, chosen as transformers would. -ENOENT if it holds none. */
ptrdiff_t wfs_catalog_choose(const wfs_catalog *catalog, wfs_error *error);

/* The Hugging Face cache's own directories: blobs/, in a repository or beside all of them, which
 * only its links should lead to, and .no_exist/, whose empty files record what a repository lacks.
 */
bool wfs_is_hub_blobs(const wfs_listing *listing, const char *name);
bool wfs_is_hub_absences(const char *path);
