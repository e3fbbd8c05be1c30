/* How much of a checkpoint's files is in the page cache, and emptying it of them. */
#pragma once

#include "format/manifest.h"

/* Stores the part, from 0 to 1, of the manifest's source pages that is cached. */
int wfs_cached_part(const wfs_manifest *manifest, double *part, wfs_error *error);
/* Fails if the pages stay, as they do on tmpfs or while a process has them mapped. */
int wfs_drop_cached(const wfs_manifest *manifest, wfs_error *error);
