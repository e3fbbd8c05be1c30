/* A checkpoint's files written as safetensors, on read: realigned ones, and the twins of pickles.
 */
#pragma once

#include "format/model.h"

/* Where the data of a generated file starts: at a multiple of this. */
#define WFS_REWRITE_ALIGNMENT 4096

/* Whether MODEL, parsed from one safetensors file, has a tensor that is misaligned or anything that
 * the reference reader refuses. */
bool wfs_rewrite_is_needed(const wfs_model *model);

/* The tensors of source number SHARD as a safetensors file, in an empty LAYOUT. Of a PyTorch
 * checkpoint, that is its twin: just the subtree if it has one, and the dtypes that safetensors
 * has. */
int wfs_rewrite_layout(const wfs_model *model, size_t shard, wfs_layout *layout, wfs_error *error);

/* The index of a sharded twin whose files are called NAMES. */
void wfs_rewrite_index(wfs_text *out, const wfs_model *model, const char *const *names);

/* Whether MODEL is a PyTorch checkpoint that is worth a twin. */
bool wfs_has_twin(const wfs_model *model);
/* Whether that twin has all of its tensors, under the same names. */
bool wfs_twin_is_whole(const wfs_model *model);
