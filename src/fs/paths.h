/* Resolves SOURCE, MOUNTPOINT and the socket's path, and says what to do where one is wrong. */
#pragma once

#include "fs/state.h"

/* Whether MOUNTPOINT is /dev/fd/N, a mount that a privileged parent has made already. */
bool wfs_is_descriptor_mountpoint(const char *mountpoint);
/* Whether the mount has been taken out of the tree, and lives on only for its open files. */
bool wfs_mount_is_detached(void *mount);
bool wfs_is_mounted_weightfs(dev_t device);
/* Fills in the paths and the top. */
int wfs_mount_resolve_paths(wfs_mount *mount, wfs_error *error);
