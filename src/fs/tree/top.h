/* SOURCE itself: where its links lead now, its attributes, and the space in use there.
 *
 * Every path into the mount asks for these, `weightfsctl status` included. So if SOURCE does not
 * answer, the last answer is given. */
#pragma once

#include <sys/statvfs.h>

#include "discover/listing.h"

typedef struct wfs_top_state {
    char real[PATH_MAX];
    wfs_dirent self;
    struct statvfs space;
} wfs_top_state;

typedef struct wfs_top {
    char path[PATH_MAX]; /* absolute, or in `store`; of the directory that SOURCE lies in, if that
                            is a file */
    wfs_store *store;    /* a reference; NULL unless SOURCE is a URL */
    const char *fence;
    bool is_shared;
    pthread_mutex_t lock; /* guards the rest */
    size_t looks;         /* that are under way */
    double answered_at;
    wfs_top_state last;
} wfs_top;

/* Follows the links in `path` now, and waits for that. */
int wfs_top_resolve(const wfs_top *top, char real[PATH_MAX], wfs_error *error);
wfs_top_state wfs_top_look(wfs_top *top);
