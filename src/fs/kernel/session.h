/* The FUSE session: mounts, serves until it is unmounted or signalled, and unmounts. */
#pragma once

#include "fs/mount.h"

/* READY is the descriptor from wfs_background_fork, which this takes over, or -1. */
int wfs_session_run(wfs_mount *mount, int ready, wfs_error *error);
