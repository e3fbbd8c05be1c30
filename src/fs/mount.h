/* Opening a mount, and ending it. */
#pragma once

#include "fs/paths.h"

/* Checks the paths, reads the checkpoints at the top of SOURCE, and opens the lease socket. MOUNT
 * is to be cleared even after a failure. */
int wfs_mount_open(wfs_mount *mount, const wfs_options *options, wfs_error *error);
/* Ends the ioctls that are running, and waits for their replies. */
void wfs_mount_stop(wfs_mount *mount);
void wfs_mount_clear(wfs_mount *mount);
