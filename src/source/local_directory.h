/* This machine's directories: the store that NULL stands for in store.h. */
#pragma once

#include <limits.h>

#include "base/error.h"
#include "base/text.h"
#include "source/stamp.h"

/* What a look at a name finds, with links replaced by their targets. */
typedef struct wfs_file_status {
    wfs_stamp stamp;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    int error; /* why the target cannot be looked at, or 0 */
    bool is_link;
    /* The mode alone overstates who can read it: there is an ACL, or a link leads through a
     * directory that not everyone may search. */
    bool guarded;
} wfs_file_status;

/* Real paths, each borrowed or NULL. */
typedef struct wfs_bounds {
    const char *fence;  /* never entered, which gives EXDEV: our own mountpoint */
    const char *shared; /* a directory that other users will see; if set, `guarded` is worked out */
} wfs_bounds;

wfs_file_status wfs_local_look(const char *directory, const char *name, const wfs_bounds *bounds,
                               char real[PATH_MAX]);
int wfs_local_list(const char *directory, wfs_text *names, wfs_error *error);
/* What the link PATH says. False if it is none. */
bool wfs_local_link_target(const char *path, char target[PATH_MAX]);
