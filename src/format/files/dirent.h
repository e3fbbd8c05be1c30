/* One file of a directory, with links replaced by their targets. */
#pragma once

#include <limits.h>

#include "source/store.h"

/* The error of a file that has not answered yet. */
#define WFS_PENDING EINPROGRESS
/* Seconds that a file's siblings wait for it. */
#define WFS_PATIENCE 0.5

typedef struct wfs_prober wfs_prober;

/* How a directory is looked at. Zero has no restrictions. The strings are borrowed. */
typedef struct wfs_scope {
    wfs_store *store;   /* where the directory lies; borrowed */
    const char *fence;  /* a real path that is never entered: our own mountpoint */
    const char *only;   /* of all the checkpoints, just the one that this file belongs to */
    bool is_head;       /* that file is the checkpoint's index, or it is known to have none */
    bool only_primary;  /* see wfs_claim */
    wfs_prober *prober; /* see probe.h */
    /* The real path of a directory that other users will see; if set, `guarded` is worked out. */
    const char *shared;
    /* In a mount: the real path of SOURCE, which a derivation may not leave, and the directory's
     * path below that, with a slash after each name. */
    const char *top;
    const char *folder;
    const struct wfs_trail
        *trail; /* the derivations that led here. Only `only` is then followed. */
} wfs_scope;

typedef struct wfs_dirent {
    const char *name; /* relative to the directory */
    wfs_stamp stamp;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    int error; /* why the target cannot be looked at, or 0 */
    bool is_link;
    bool is_packed; /* no file has the name, and all else is said of NAME.packed */
    /* The mode alone overstates who can read it: there is an ACL, or a link leads through a
     * directory that not everyone may search. */
    bool guarded;
    wfs_store *store; /* borrowed from the listing or the fileset that holds the entry */
} wfs_dirent;

/* Looks at the relative path NAME below the real path DIRECTORY. The entry borrows NAME. REAL, if
 * not NULL, receives the target's real path. A target behind the fence gives the error EXDEV. */
wfs_dirent wfs_dirent_look(const char *directory, const char *name, const wfs_scope *scope,
                           char real[PATH_MAX]);
bool wfs_dirent_equal(const wfs_dirent *a, const wfs_dirent *b);
/* The file's true path, which the caller frees; NULL when memory runs out. */
char *wfs_dirent_path(const char *directory, const wfs_dirent *file);
/* The version of FILE that was listed, or an error that says why it cannot be read. */
wfs_source *wfs_dirent_source(const char *directory, const wfs_dirent *file, wfs_error *error);
