/* The tensors that lie under one layer's name, in an edit as it stands or in a stored checkpoint.
 *
 * A part of a layer is known by a word, such as `weight_scale`. Where the values have a name of
 * their own, as fused experts do, that takes the place of `weight`: `up_proj_scale`. */
#pragma once

#include "format/derived/edit_state.h"

typedef struct wfs_named {
    wfs_slice name; /* when the names were sorted */
    const wfs_manifest_tensor *tensor;
} wfs_named;

/* All the names, with indexes that are made when they are first needed. It borrows the first two.
 */
typedef struct wfs_names {
    const wfs_manifest *manifest;
    const wfs_edit_state *edit; /* if it is set, the tensors are its items */
    wfs_named *sorted;
    size_t count;
    /* By a module's name with its dot, a place in `sorted`: */
    wfs_table scales;      /* of one of its tensors that only quantisation explains */
    wfs_table activations; /* of the `scales` of a child that has no weights */
    wfs_text scratch;      /* whose `failed` tells that a search ran out of memory */
} wfs_names;

void wfs_names_clear(wfs_names *names);
int wfs_names_index(wfs_names *names, wfs_error *error);

typedef struct wfs_layer {
    wfs_names *names;
    const wfs_manifest_tensor *values;
    wfs_slice stem;    /* that its tensors' names start with */
    const char *joint; /* between that and a word */
    bool is_bare;      /* the stem is the name of the result */
} wfs_layer;

wfs_layer wfs_layer_of(wfs_names *names, const wfs_manifest_tensor *values);
/* Each is NULL if there is none. */
const wfs_manifest_tensor *wfs_layer_find(const wfs_layer *layer, const char *word);
/* By the name of the values, with SUFFIX in place of CUT. */
const wfs_manifest_tensor *wfs_layer_sibling(const wfs_layer *layer, const char *cut,
                                             const char *suffix);
/* The tensors whose names start with the stem and JOINT, the values too. The names are indexed. */
const wfs_named *wfs_layer_list(const wfs_layer *layer, const char *joint, size_t *count);

/* LENGTH of a tensor's bytes, from OFFSET. */
int wfs_layer_read(const wfs_layer *layer, const wfs_manifest_tensor *tensor, uint64_t offset,
                   void *to, size_t length, wfs_error *error);
/* Whether each element of TENSOR is NUMBER. Integers are only ever found to be 0. */
int wfs_layer_holds_only(const wfs_layer *layer, const wfs_manifest_tensor *tensor, float number,
                         bool *holds, wfs_error *error);

static inline wfs_slice wfs_name_of(const wfs_manifest_tensor *tensor)
{
    return (wfs_slice){tensor->info.name, tensor->info.name_length};
}

/* NAME up to and with its last dot, and the rest of it. */
wfs_slice wfs_module_of(wfs_slice name);
wfs_slice wfs_leaf_of(wfs_slice name);
/* Whether a tensor with this LEAF is named as scales, zero points and the like are. */
bool wfs_is_named_as_part(wfs_slice leaf);
uint64_t wfs_count_of(const wfs_manifest_tensor *tensor);

static inline bool wfs_dtype_is_ggml(wfs_dtype dtype)
{
    return dtype > WFS_DTYPE_C128;
}
