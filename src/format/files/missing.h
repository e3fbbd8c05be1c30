/* The files that a checkpoint lacks, in one message that names them all. */
#pragma once

#include "format/files/index.h"

/* Fails if MISSING has any shards, and sorts those. They are relative to the directory that the
 * file PATH lies in. */
int wfs_missing_report(wfs_index *missing, const char *path, wfs_error *error);
