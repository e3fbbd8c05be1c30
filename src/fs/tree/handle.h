/* An open file or directory. It has a reference to its node. */
#pragma once

#include "fs/ioctl/document.h"
#include "fs/tree/announce.h"
#include "fs/tree/backing.h"
#include "fs/tree/directory.h"

/* One open file's reading, as ahead.h follows it. */
typedef struct wfs_pass {
    bool is_watched;
    uint64_t start;   /* of its latest run of reads near one another */
    uint64_t reached; /* by that run */
    uint64_t bytes;   /* read in it */
    uint64_t fetched; /* everything before this has been asked for; 0 if the run gets no help */
    int order;        /* in which it walks its checkpoint, from 1; 0 if that is not known */
} wfs_pass;

typedef struct wfs_handle {
    wfs_link link;
    wfs_node *node;
    wfs_manifest *manifest; /* of a tensor or a checkpoint, which thus keeps its version */
    wfs_backing *backing;   /* of a file */
    atomic_bool has_logged;
    wfs_sequences sequences;

    pthread_mutex_t lock; /* guards the rest */
    wfs_directory directory;
    bool has_been_read;
    wfs_pass pass;
    wfs_document *document; /* the snapshot of WFS_IOC_DESCRIBE, or NULL */
} wfs_handle;

/* -ESTALE if the node's source is no longer there. */
int wfs_handle_open(wfs_request *request, wfs_handle **handle, wfs_error *error);
/* Returns the bytes read, which are fewer than SIZE only at the end of the file. */
ssize_t wfs_handle_read(const wfs_handle *handle, uint64_t offset, wfs_buffer *to, size_t size,
                        wfs_error *error);
void wfs_handle_ref(wfs_handle *handle);
void wfs_handle_unref(wfs_handle *handle);
void wfs_handle_destroy(void *handle, void *unused);
