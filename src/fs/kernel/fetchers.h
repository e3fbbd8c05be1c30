/* Threads that open the mount's own files, as any program would, and have the kernel read them
 * ahead.
 *
 * Most of a first pass goes on making pages for the mount's cache, which the kernel otherwise does
 * on the reader's thread. The bytes still come by ordinary reads, with all their checks.
 *
 * NOTIFY_STORE would do the same from the inside, but waits, beyond any signal, for a page that a
 * read has locked, while it holds /dev/fuse open. A daemon killed just then would never end, nor
 * would its readers. A fetcher has its own table of descriptors, and so holds nothing. */
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define WFS_MAX_FETCHERS 8
#define WFS_MAX_FETCHES 64
/* Marks a fetcher's opens. Nobody else asks for it on a file that is only read. */
#define WFS_FETCHER_FLAG O_DSYNC

typedef struct wfs_fetch {
    char *path;
    uint64_t inode;
    uint64_t start;
    uint64_t end;
} wfs_fetch;

/* Zero, with the lock and the condition initialised, has no threads and takes no work. */
typedef struct wfs_fetchers {
    pthread_mutex_t lock;
    pthread_cond_t added;
    _Atomic size_t most;
    dev_t device;
    uint64_t step; /* the most that the kernel reads ahead for one call */
    pthread_t threads[WFS_MAX_FETCHERS];
    size_t count;
    wfs_fetch queue[WFS_MAX_FETCHES];
    uint64_t first;
    uint64_t end;
} wfs_fetchers;

/* For the mount that is DEVICE and has READ_AHEAD bytes of it. With a COUNT of 0 there are as many
 * as will help on this machine, which may be none. */
void wfs_fetchers_allow(wfs_fetchers *fetchers, size_t count, dev_t device, uint64_t read_ahead);
/* Copies the path. Does nothing if they are far behind. */
void wfs_fetchers_add(wfs_fetchers *fetchers, wfs_fetch fetch);
/* Once the mount has ended, since they may be waiting for it. */
void wfs_fetchers_clear(wfs_fetchers *fetchers);
