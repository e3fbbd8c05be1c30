/* A revision's commit, and that commit's files. Both are kept in the cache: a commit's files never
 * change, and offline a revision stands for the commit that it was last seen at. */
#pragma once

#include "source/stores/hub/repository.h"

/* Sets the repository's commit. */
int wfs_hub_pin(wfs_repository *repository, wfs_error *error);
/* -ENETDOWN if it is offline, and the files have never been listed. */
int wfs_hub_list(wfs_repository *repository, wfs_remote_files *files, wfs_error *error);
