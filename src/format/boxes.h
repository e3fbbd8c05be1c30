/* Joins a tensor from the boxes into which a distributed checkpoint has cut it. */
#pragma once

#include "format/builder.h"

typedef struct wfs_box {
    uint64_t offsets[WFS_MAX_RANK];
    uint64_t sizes[WFS_MAX_RANK];
} wfs_box;

/* Set `builder`, the sizes of `whole`, and the name, dtype and rank in `spec`. It owns `parts`. */
typedef struct wfs_tiling {
    wfs_builder *builder;
    wfs_tensor_spec spec;
    wfs_box whole; /* in torch's elements, of which one holds two of F4 */
    uint64_t signatures;
    wfs_data *parts;
    size_t count;
} wfs_tiling;

void wfs_tiling_clear(wfs_tiling *tiling);
/* PART has the bytes of BOX, which is not empty, and whose elements have UNIT bytes. */
int wfs_tiling_add(wfs_tiling *tiling, const wfs_box *box, uint64_t unit, wfs_data part,
                   wfs_error *error);
/* Whether the boxes fill the whole, without overlapping. */
bool wfs_tiling_is_filled(const wfs_tiling *tiling);
/* Gives the builder the tensor, which is filled, and whose size in `spec` is set. */
int wfs_tiling_finish(wfs_tiling *tiling, wfs_error *error);
