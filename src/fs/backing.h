/* What all the concurrent opens of one file share: the file that has the same bytes, if any.
 *
 * The kernel demands that they use one mode and one backing file, so the first open chooses for
 * all. Its count of opens drops before it tells us, so ours is never the smaller. */
#pragma once

#include "fs/node.h"

typedef struct wfs_backing {
    wfs_node *node;
    size_t opens;       /* guarded by the mount's backing_lock */
    wfs_source *source; /* held: the file that aligned/ leaves unchanged, or NULL */
    int source_fd;

    pthread_mutex_t lock; /* held while choosing */
    bool is_chosen;
    int id;         /* for passthrough; 0 if the daemon serves the reads */
    wfs_hold *hold; /* on a preloaded copy */
} wfs_backing;

/* Counts an open of NODE, whose LAYOUT is held. BACKING stays NULL if no file can stand in. */
int wfs_backing_open(wfs_node *node, const wfs_layout *layout, fuse_req_t request,
                     wfs_backing **backing, wfs_error *error);
void wfs_backing_close(wfs_backing *backing);

/* While an unchanged file is open, its size and times are its source's present ones. */
void wfs_backing_follow(const wfs_node *node, struct stat *status);
