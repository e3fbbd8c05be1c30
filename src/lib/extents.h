/* Where the bytes of a mount's files are stored: asking the daemon, and remembering for a moment.
 *
 * A question waits for the daemon, which takes longer than copying a small tensor. */
#pragma once

#include "layout/layout.h"
#include "os/mapping.h"

typedef struct wfs_known_extent {
    wfs_stamp file;
    uint64_t offset;
    uint64_t length;
    wfs_source *source; /* only a path and a stamp: it is never opened */
    uint64_t source_offset;
    wfs_extent original; /* if the source is packed; else zero */
    double expires;
} wfs_known_extent;

/* Zero, with the lock initialised, knows none. */
typedef struct wfs_extents {
    pthread_mutex_t lock;
    wfs_known_extent known[16];
    size_t count;
} wfs_extents;

/* LENGTH bytes at OFFSET in the file of MAPPING, of which stat gives FILE. */
typedef struct wfs_file_part {
    const wfs_mapping *mapping;
    wfs_stamp file;
    uint64_t offset;
    uint64_t length;
} wfs_file_part;

void wfs_extents_clear(wfs_extents *extents);
/* Each fills an empty LAYOUT, with a held source. The first is false if it does not know. The
 * second asks through FD, and gives ENOTTY if that is of another file system than ours. */
bool wfs_extents_recall(wfs_extents *extents, const wfs_file_part *part, wfs_layout *layout);
int wfs_extents_ask(wfs_extents *extents, const wfs_file_part *part, int fd, wfs_layout *layout,
                    wfs_error *error);
