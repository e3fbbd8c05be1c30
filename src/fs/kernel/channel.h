/* Stands between libfuse and /dev/fuse, to make up for faults of libfuse.
 *
 * Before 3.17 it accepts FUSE_CAP_PARALLEL_DIROPS and never tells the kernel, which then lets one
 * LOOKUP or READDIR at a time into a directory: one stalled header would block all its siblings.
 * Nor can it ask for passthrough, so that is done here, for every release alike.
 *
 * An unmount that overtakes a request gives ECONNABORTED in place of ENODEV. libfuse takes that for
 * a failure, and may cancel the thread that reports it while it holds stderr's lock.
 *
 * A 3.18 that was built against a glibc without statx never answers FUSE_STATX, and stat(1) hangs.
 * As an unknown request it gets ENOSYS, and the kernel asks with GETATTR from then on.
 *
 * Before 3.14 there is no place to stand: the first two faults remain, and there is no passthrough.
 */
#pragma once

#include "fs/state.h"

/* SESSION is mounted, has a wfs_mount as its user data, and has read no request yet. */
int wfs_channel_amend(struct fuse_session *session, wfs_error *error);
