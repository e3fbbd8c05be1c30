/* The safetensors that torch.distributed.checkpoint has each rank write.
 *
 * Each holds that rank's piece of a tensor under the tensor's own name, and its metadata says where
 * each piece starts. Nothing records the whole shape or the number of ranks, so a tensor reaches as
 * far as its pieces do, as it does for torch's reader. */
#pragma once

#include "format/builder.h"

/* Reads every shard, and gives the builder whole tensors. */
int wfs_pieces_join(wfs_builder *builder, wfs_error *error);
/* After shards were read as usual: says so if their tensors are such pieces. */
int wfs_pieces_mark(wfs_builder *builder, wfs_error *error);
