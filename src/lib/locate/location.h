/* From a PATH to the checkpoint that it stands for. This is where a PATH is told apart: it leads to
 * files in a store, or to a checkpoint's directory in a mount. */
#pragma once

#include <weightfs/ioctl.h>

#include "discover/search.h"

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

/* The one checkpoint at PATH or a few levels below it. PATH may be an id in the Hub's cache. */
int wfs_location_find(wfs_location *location, const char *path, wfs_error *error);
/* The same for a PATH in STORE. */
int wfs_location_find_in(wfs_location *location, wfs_store *store, const char *path,
                         wfs_error *error);

typedef struct wfs_visitor {
    /* Gets either a LOCATION, whose contents it may take, or the PROBLEM with PATH. */
    void (*checkpoint)(void *context, const char *path, wfs_location *location,
                       const wfs_error *problem);
    /* Gets each directory after its checkpoints; in a mount, as it is under aligned/. */
    void (*directory)(void *context, wfs_store *store, const char *path);
    void *context;
} wfs_visitor;

/* Visits every checkpoint at or below PATH. */
void wfs_location_walk(const char *path, const wfs_visitor *visitor);

/* Sets STORE to where PATH lies, and INSIDE to its path there, which the caller frees. An id in the
 * Hub's cache is left as it is. */
int wfs_location_store(const char *path, wfs_store **store, char **inside, wfs_error *error);

/* Looks at PATH alone. For a directory without a primary model, there is only a `path`: that of its
 * counterpart under tensors/. ENOTTY outside a mount, and where tensors/ cannot be reached. */
int wfs_location_in_mount(wfs_location *location, const char *path, wfs_error *error);
/* What stands for the real path REAL, in any view of a mount, under VIEW. The caller frees it. */
char *wfs_location_in_view(const char *real, const char *view);
