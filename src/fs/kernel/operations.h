/* The FUSE operations. Their user data is the wfs_mount. */
#pragma once

#include <fuse_lowlevel.h>

#include "fs/tree/handle.h"

extern const struct fuse_lowlevel_ops wfs_operations;

/* REQUEST has its node, and perhaps the other members up to `stops_itself`. It keeps its node or
 * its handle until it is cleared, which it is to be even after a failure of wfs_request_enter. */
int wfs_request_begin(wfs_request *request, fuse_req_t kernel);
void wfs_request_clear(wfs_request *request);

void wfs_ioctl(fuse_req_t request, fuse_ino_t id, unsigned command, void *argument,
               struct fuse_file_info *file, unsigned flags, const void *in, size_t in_size,
               size_t out_size);

static inline wfs_handle *wfs_handle_of(const struct fuse_file_info *file)
{
    return wfs_pointer(file->fh);
}
