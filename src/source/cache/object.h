/* One version of a remote object, read through the cache by a pool of fetching threads.
 *
 * Missing blocks are fetched in runs, one request each. A run's bytes arrive in a
 * buffer, from which readers copy each block as soon as it is there. Only then do they go to the
 * cache's file (storing.h). A run that cannot be cached stays in memory until
 * its room is needed. Runs that a reader waits for come first, and then announced ones, in order
 * unless a file's writer is too busy.
 *
 * All functions are safe to call from any thread, and in a forked child, which adds nothing to the
 * cache's files that were open at the fork. */
#pragma once

#include "source/cache/directory.h"
#include "source/http/environment.h"
#include "source/http/message.h"

/* Keeps the table of an object's blocks within 64 MiB. */
#define WFS_MAX_OBJECT_SIZE ((uint64_t)16 << 40)

typedef struct wfs_object wfs_object;

/* Where an object's bytes come from. NAME and CONTEXT are borrowed until the object is freed. */
typedef struct wfs_object_origin {
    const char *name;
    wfs_digest identity; /* equal only for equal content */
    uint64_t size;
    uint64_t longest_run; /* 0 for what suits HTTP */
    /* Fills RANGE, on a fetching thread. -ESTALE fails every later fetch of the object too. */
    int (*fetch)(void *context, wfs_http_range *range, wfs_error *error);
    void *context;
} wfs_object_origin;

wfs_object *wfs_object_new(const wfs_object_origin *origin, const wfs_remote_settings *settings,
                           wfs_error *error);
/* It is closed. What it has fetched still goes to the cache, and the process's exit waits for that.
 */
void wfs_object_free(wfs_object *object);

/* The calls below lie between these two, which do not nest. Closing stops what is being fetched. */
int wfs_object_open(wfs_object *object, wfs_error *error);
void wfs_object_close(wfs_object *object);

int wfs_object_read(wfs_object *object, uint64_t offset, void *to, size_t length, wfs_error *error);
void wfs_object_announce(wfs_object *object, uint64_t offset, uint64_t length);

/* A new descriptor of the cache's copy, if that was whole when the object was opened; else -1. */
int wfs_object_find_whole(wfs_object *object);
/* The same, after fetching what is missing. -ENOTSUP, with ERROR untouched, if it cannot be cached.
 */
int wfs_object_fetch_whole(wfs_object *object, wfs_error *error);

/* Counts for the whole process, for progress and for `status`. */
typedef struct wfs_fetch_counts {
    uint64_t bytes;
    uint64_t runs;
} wfs_fetch_counts;

wfs_fetch_counts wfs_fetch_counts_now(void);
