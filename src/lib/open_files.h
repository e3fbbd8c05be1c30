/* The files behind a program's mappings, each opened once.
 *
 * Closing any descriptor of a file ends all the fcntl locks that the process has on it, and opening
 * one drops the file's cached pages on most FUSE mounts. So a file stays open while the program
 * maps it, and while anybody has a lock on it. A thread closes it soon after, so that it keeps
 * neither disk space nor a mount in use. The list is the process's, as the locks are. */
#pragma once

#include "os/mapping.h"
#include "source/source.h"

/* A reference to a held source for the file at PATH, of which stat has just given STAMP. If that
 * has changed since, the source has another stamp. MAPPING is what it is wanted for. */
wfs_source *wfs_open_files_get(const char *path, const wfs_stamp *stamp, const wfs_mapping *mapping,
                               wfs_error *error);
