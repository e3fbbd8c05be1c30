/* Reads a file on another FUSE file system in long sequential runs, several at once.
 *
 * Such a daemon commonly keeps one download going for each open file, and starts a new one whenever
 * a read jumps. Threads that share a descriptor make every read jump. So the file is read as a
 * remote object is, without a cache, and each run through a descriptor of its own. */
#pragma once

#include "source/cache/object.h"

typedef struct wfs_streams {
    wfs_object *object; /* open; announce to it and read from it */
    int fd;
    const char *name;
} wfs_streams;

/* Whether the file system of FD, which is DEVICE, is of that kind. */
bool wfs_streams_suit(int fd, uint64_t device);
/* FD and NAME are borrowed until it is freed. A COUNT of 0 is the default. */
wfs_streams *wfs_streams_new(int fd, const char *name, uint64_t size, unsigned count,
                             wfs_error *error);
void wfs_streams_free(wfs_streams *streams);
