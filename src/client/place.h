/* From a PATH to the checkpoint that it stands for, inside a mount or outside. */
#pragma once

#include "format/catalog.h"

/* Owns all that it points to. Start from WFS_NO_PLACE. */
typedef struct wfs_place {
    char *path;
    int fd;                   /* the checkpoint's directory in a mount, or -1 */
    struct wfs_ioc_info info; /* of that directory */
    wfs_candidate *candidate; /* outside a mount */
} wfs_place;

#define WFS_NO_PLACE ((wfs_place){.fd = -1})

void wfs_place_clear(wfs_place *place);

static inline bool wfs_place_is_checkpoint(const wfs_place *place)
{
    return place->fd >= 0 || place->candidate;
}

/* Looks at PATH alone. For a directory that holds no checkpoint, only `path` is set: that of the
 * directory, or of its counterpart under a mount's tensors/. */
int wfs_place_look(wfs_place *place, const char *path, wfs_error *error);
/* The same for a PATH that is taken as plain files, wherever it lies. */
int wfs_place_look_at_files(wfs_place *place, const char *path, wfs_error *error);
/* The same for a checkpoint's index or, if it has none, its first file. That reads no sibling. */
int wfs_place_look_at_head(wfs_place *place, const char *path, wfs_error *error);
/* The one checkpoint at PATH or a few levels below it. */
int wfs_place_find(wfs_place *place, const char *path, wfs_error *error);

/* Gets either a PLACE, whose contents it may take, or the PROBLEM with PATH. */
typedef void (*wfs_visitor)(void *context, const char *path, wfs_place *place,
                            const wfs_error *problem);
/* Visits every checkpoint at or below PATH. */
void wfs_place_walk(const char *path, wfs_visitor visit, void *context);

/* Like wfs_place_look, but ENOTTY outside a mount, and where tensors/ cannot be reached from PATH.
 */
int wfs_place_in_mount(wfs_place *place, const char *path, wfs_error *error);
/* Whether a search should enter this entry of a directory. */
bool wfs_is_worth_entering(const wfs_listing *listing, const wfs_dirent *entry);
