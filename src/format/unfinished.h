/* Downloads that have their full size long before they have their bytes, and read as zeros. */
#pragma once

#include "source/source.h"

/* -EIO if the file is certainly unfinished: a downloader's control file lies beside it, or space
 * that was reserved for it has never been written. Holds the source meanwhile. */
int wfs_source_check_finished(wfs_source *source, wfs_error *error);

/* A sparse file may be unfinished too, or whole and copied by a tool that skips zeros. */
typedef struct wfs_holes {
    uint64_t first; /* the offset of the first */
    uint64_t size;  /* of all; 0 if it has none, or the file system does not say */
} wfs_holes;

wfs_holes wfs_holes_of(const char *path);
