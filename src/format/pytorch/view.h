/* A tensor as torch describes it: a view of a storage. */
#pragma once

#include "format/builder.h"
#include "format/io/stream.h"

/* An element type, by the name that the file gives it. */
typedef struct wfs_torch_type {
    wfs_slice name;
    wfs_dtype dtype;
    uint32_t unit; /* 0 for one that we do not know */
} wfs_torch_type;

/* NAME is that of a dtype, such as float32; or of a storage's class, such as FloatStorage. */
wfs_torch_type wfs_torch_dtype(wfs_slice name);
wfs_torch_type wfs_torch_storage_type(wfs_slice name);

typedef struct wfs_torch_view {
    wfs_region storage;
    wfs_slice key; /* of the storage, for messages */
    wfs_torch_type type;
    uint64_t offset;
    uint64_t shape[WFS_MAX_RANK];
    uint64_t strides[WFS_MAX_RANK];
    size_t rank;
    bool big_endian;
    bool conjugate;
    bool negate;
} wfs_torch_view;

/* Gives the builder the tensor, or leaves it out if it cannot be served. SPEC holds its name. */
int wfs_torch_add_view(wfs_builder *builder, wfs_torch_view *view, wfs_tensor_spec spec,
                       wfs_error *error);
