/* What to fetch ahead of a reader that goes through a file, or a checkpoint's tensors, in order.
 *
 * The daemon hears nothing of pages that are there already. So a page is left out every few MiB,
 * and at the end of a file, and the reader's request for it says how far it has come. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* One open file's reading. */
typedef struct wfs_pass {
    bool is_watched;
    uint64_t start;   /* of its latest run of reads near one another */
    uint64_t reached; /* by that run */
    uint64_t bytes;   /* read in it */
    uint64_t fetched; /* everything before this has been asked for; 0 if the run gets no help */
    int order;        /* in which it walks its checkpoint, from 1; 0 if that is not known */
} wfs_pass;

/* The checkpoints in which a large tensor was last opened. Zero, with the lock initialised, is
 * none. */
typedef struct wfs_walks {
    pthread_mutex_t lock;
    struct wfs_walk {
        uint64_t key;
        uint32_t tensor;
        uint32_t prepared; /* one more than the tensor whose start has been fetched */
        bool is_finished;  /* `tensor` was read to its end */
    } each[8];
    size_t count;
} wfs_walks;

struct wfs_handle;

/* FLAGS are those of open(2). */
void wfs_ahead_opened(struct wfs_handle *handle, int flags);
void wfs_ahead_reading(struct wfs_handle *handle, uint64_t offset, uint64_t size);
