/* What all the concurrent opens of one file share: its layout, and the file that has the same
 * bytes, if any.
 *
 * The kernel demands that they use one mode and one backing file, so the first open chooses for
 * all. Its count of opens drops before it tells us, so ours is never the smaller. */
#pragma once

#include "fs/tree/node.h"

typedef struct wfs_backing {
    wfs_node *node;
    size_t opens; /* guarded by the mount's backing_lock */

    pthread_mutex_t lock; /* held while the first open fills in the rest, which then stays */
    bool is_built;
    wfs_layout layout;            /* holds its sources, so a rename over them changes nothing */
    _Atomic(wfs_source *) source; /* the layout's, if aligned/ leaves that local file unchanged */
    int source_fd;
    int id;                  /* for passthrough; 0 if the daemon serves the reads */
    wfs_lease_record *lease; /* on a preloaded copy */
} wfs_backing;

/* Counts an open of the request's node; BACKING is to be closed even after a failure. -ESTALE if
 * the node's source is no longer there. */
int wfs_backing_open(wfs_request *request, wfs_backing **backing, wfs_error *error);
void wfs_backing_close(wfs_backing *backing);

/* While an unchanged file is open, its size and times are its source's present ones. */
void wfs_backing_follow(const wfs_node *node, struct stat *status);
