/* Makes up for what libfuse before 3.17 leaves out of its reply to INIT.
 *
 * It accepts FUSE_CAP_PARALLEL_DIROPS and never tells the kernel, which then lets one LOOKUP or
 * READDIR at a time into a directory: one stalled header would block all its siblings. */
#pragma once

#include "fs/mount.h"

/* SESSION is mounted, has a wfs_mount as its user data, and has read no request yet. */
int wfs_channel_amend(struct fuse_session *session, wfs_error *error);
