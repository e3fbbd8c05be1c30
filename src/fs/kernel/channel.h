/* Stands between libfuse and /dev/fuse, to make up for two faults of libfuse.
 *
 * Before 3.17 it accepts FUSE_CAP_PARALLEL_DIROPS and never tells the kernel, which then lets one
 * LOOKUP or READDIR at a time into a directory: one stalled header would block all its siblings.
 *
 * An unmount that overtakes a request gives ECONNABORTED in place of ENODEV. libfuse takes that for
 * a failure, and may cancel the thread that reports it while it holds stderr's lock.
 *
 * Before 3.14 there is no place to stand, and both faults remain. */
#pragma once

#include "fs/mount.h"

/* SESSION is mounted, has a wfs_mount as its user data, and has read no request yet. */
int wfs_channel_amend(struct fuse_session *session, wfs_error *error);
