/* The checkpoints of one directory, found from file names and indexes without parsing any. */
#pragma once

#include "discover/hub.h"
#include "format/files/fileset.h"

/* Owns all that it points to. Zero is an empty catalog. */
typedef struct wfs_catalog {
    wfs_listing listing;
    wfs_fileset **filesets; /* sorted by name; a subdirectory's only if it is that checkpoint */
    size_t count;
    bool provisional; /* some file could not be read, which may pass */
} wfs_catalog;

void wfs_catalog_clear(wfs_catalog *catalog);
/* Whether building from LISTING would give the same catalog. */
bool wfs_catalog_is_current(const wfs_catalog *catalog, const wfs_listing *listing,
                            const wfs_scope *scope);

bool wfs_catalog_has_primary(const wfs_catalog *catalog);
/* The same, not counting training state, beside which the model is often a subdirectory. */
bool wfs_catalog_has_model(const wfs_catalog *catalog);

/* These return an index into `filesets`, or a negated errno. */
ptrdiff_t wfs_catalog_find(const wfs_catalog *catalog, const char *name);
/* The first that has the file NAME, even as a companion. Derivations do not count. */
ptrdiff_t wfs_catalog_user(const wfs_catalog *catalog, const char *name);
/* The checkpoint that the file NAME belongs to, or else the one that has that name. */
ptrdiff_t wfs_catalog_owner(const wfs_catalog *catalog, const char *name, wfs_error *error);
/* The directory's one primary model, chosen as transformers would. -ENOENT if it holds none. */
ptrdiff_t wfs_catalog_choose(const wfs_catalog *catalog, wfs_error *error);
