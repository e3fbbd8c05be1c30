/* From a PATH to the checkpoint that it stands for, inside a mount or outside. */
#pragma once

#include <weightfs/ioctl.h>

#include "discover/catalog.h"

/* Owns all that it points to. Start from WFS_NO_LOCATION. */
typedef struct wfs_location {
    char *path;
    bool in_mount;
    int fd;                   /* the checkpoint's directory in a mount, or -1 */
    struct wfs_ioc_info info; /* of that directory */
    wfs_fileset *fileset;     /* outside a mount */
} wfs_location;

#define WFS_NO_LOCATION ((wfs_location){.fd = -1})

void wfs_location_clear(wfs_location *location);

static inline bool wfs_location_is_checkpoint(const wfs_location *location)
{
    return location->fd >= 0 || location->fileset;
}

/* Looks at PATH alone. For a directory without a primary model, there is only a `path`: that
 * of the directory, or of its counterpart under a mount's tensors/. */
int wfs_location_look(wfs_location *location, const char *path, wfs_error *error);
/* The same for a PATH that is taken as plain files, wherever it lies. */
int wfs_location_look_at_files(wfs_location *location, const char *path, wfs_error *error);
/* The same for a checkpoint's index or, if it has none, its first file. That reads no sibling. */
int wfs_location_look_at_head(wfs_location *location, const char *path, wfs_error *error);
/* The one checkpoint at PATH or a few levels below it. PATH may be an id in the Hub's cache. */
int wfs_location_find(wfs_location *location, const char *path, wfs_error *error);

typedef struct wfs_visitor {
    /* Gets either a LOCATION, whose contents it may take, or the PROBLEM with PATH. */
    void (*checkpoint)(void *context, const char *path, wfs_location *location,
                       const wfs_error *problem);
    /* Gets each directory after its checkpoints; in a mount, as it is under aligned/. */
    void (*directory)(void *context, const char *path);
    void *context;
} wfs_visitor;

/* Visits every checkpoint at or below PATH. */
void wfs_location_walk(const char *path, const wfs_visitor *visitor);

/* Like wfs_location_look, but ENOTTY outside a mount, and where tensors/ cannot be reached from
 * PATH.
 */
int wfs_location_in_mount(wfs_location *location, const char *path, wfs_error *error);
/* What stands for the real path REAL, in any view of a mount, under VIEW. The caller frees it. */
char *wfs_location_in_view(const char *real, const char *view);
/* Whether a search should enter this entry of a directory. */
bool wfs_is_worth_entering(const wfs_catalog *catalog, const wfs_dirent *entry);
