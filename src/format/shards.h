/* Reads the shards of a checkpoint into its builder, in order. */
#pragma once

#include "format/builder.h"

/* The manifest's sources are set. Where they are slow to answer, several are read at once, with the
 * same result. */
int wfs_shards_read(wfs_builder *builder, wfs_error *error);
/* One of them. */
int wfs_shard_read(wfs_builder *builder, size_t shard, wfs_error *error);
