/* Turns a fileset into a manifest: reads each shard, then settles which tensor has each name. */
#pragma once

#include "format/files/fileset.h"
#include "format/manifest.h"

/* Parses every shard. Fails unless the checkpoint can be served whole. */
wfs_manifest *wfs_fileset_parse(const wfs_fileset *fileset, wfs_error *error);
/* The same, and reads all of each zip member to compare it with its CRC. ERROR is not NULL. */
int wfs_fileset_verify(const wfs_fileset *fileset, wfs_error *error);
