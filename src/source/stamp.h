/* What tells one version of a file from another. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

/* Stamps are compared whole, and only the size and the time mean anything to others. So a source
 * that is no local file puts a hash of its address and version into `inode` and `changed`, and
 * WFS_NO_DEVICE into `device`. */
typedef struct wfs_stamp {
    uint64_t device;
    uint64_t inode;
    uint64_t size;
    int64_t seconds;
    int64_t nanoseconds;
    uint64_t changed; /* the ctime in nanoseconds; if 0, a local file takes the one that it finds */
} wfs_stamp;

#define WFS_NO_DEVICE UINT64_MAX

wfs_stamp wfs_stamp_of(const struct stat *status);
bool wfs_stamp_equal(const wfs_stamp *a, const wfs_stamp *b);
