/* A checkpoint's files written as safetensors, on read: realigned ones, and converted pickles.
 */
#pragma once

#include "format/manifest.h"

/* Where the data of a generated file starts: at a multiple of this. */
#define WFS_REWRITE_ALIGNMENT 4096

/* Whether MANIFEST, parsed from one safetensors file, has a tensor that is misaligned or anything
 * that the reference reader refuses. */
bool wfs_rewrite_is_needed(const wfs_manifest *manifest);

/* The tensors of source number SHARD as a safetensors file, in an empty LAYOUT. Of a PyTorch
 * checkpoint, that is its conversion: just the subtree if it has one, and the dtypes that
 * safetensors has. */
int wfs_rewrite_layout(const wfs_manifest *manifest, size_t shard, wfs_layout *layout,
                       wfs_error *error);

/* The index of a sharded conversion whose files are called NAMES. */
void wfs_rewrite_index(wfs_text *out, const wfs_manifest *manifest, const char *const *names);

/* Whether MANIFEST is a PyTorch checkpoint that is worth converting. */
bool wfs_is_convertible(const wfs_manifest *manifest);
/* Whether that conversion has all of its tensors, under the same names. */
bool wfs_converts_whole(const wfs_manifest *manifest);
