/* An open file or directory. The kernel keeps its node alive. */
#pragma once

#include "fs/backing.h"

typedef struct wfs_handle {
    wfs_link link;
    wfs_node *node;
    wfs_layout layout;    /* of a file; holds its sources, so a rename over them changes nothing */
    wfs_backing *backing; /* or NULL */
    atomic_bool has_logged;

    pthread_mutex_t lock; /* guards the rest */
    wfs_directory directory;
    bool has_been_read;
    wfs_text document; /* the snapshot of WFS_IOC_DESCRIBE */
    uint32_t subject;
} wfs_handle;

/* -ESTALE if the node's source is no longer there. */
int wfs_handle_open(wfs_node *node, fuse_req_t request, wfs_handle **handle, wfs_error *error);
/* Returns the bytes read, which are fewer than SIZE only at the end of the file. */
ssize_t wfs_handle_read(const wfs_handle *handle, uint64_t offset, wfs_buffer *to, size_t size,
                        wfs_error *error);
void wfs_handle_close(wfs_handle *handle);
void wfs_handle_destroy(void *handle, void *unused);
