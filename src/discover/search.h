/* From a PATH in a store to the checkpoint that it stands for. */
#pragma once

#include "discover/catalog.h"

/* What a look at one path finds. It owns its pointers, and zero is nothing. */
typedef struct wfs_spot {
    char *path; /* the checkpoint's, or the real path of a directory without a primary model */
    bool is_checkpoint;
    wfs_fileset *fileset; /* of a checkpoint that was found among files */
    /* If the checkpoints there show as directories, as under a mount's tensors/: the directory that
     * shows the files. Else NULL. */
    char *mirror;
} wfs_spot;

void wfs_spot_clear(wfs_spot *spot);
/* Looks at PATH alone, as plain files. */
int wfs_spot_look(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error);
/* The same for a checkpoint's index or, if it has none, its first file. That reads no sibling. */
int wfs_spot_look_at_head(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error);

/* wfs_spot_look, or one that knows more. It replaces what SPOT holds. */
typedef int wfs_spot_looker(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error);

/* Moves SPOT, which LOOK has found at PATH, to the one checkpoint that is there or a few levels
 * below. If that cannot be looked at, SPOT is left with just its path. */
int wfs_search(wfs_spot *spot, wfs_store *store, const char *path, wfs_spot_looker *look,
               wfs_error *error);
/* Whether a search should enter this entry of a directory. */
bool wfs_is_worth_entering(const wfs_catalog *catalog, const wfs_dirent *entry);
