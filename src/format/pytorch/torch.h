/* What the parts of the PyTorch reader share: the container finds the pickle and the storages, the
 * walk names the tensors in the pickle, and each tensor is then resolved against its storage. */
#pragma once

#include "format/builder.h"
#include "format/pytorch/pickle.h"

typedef struct wfs_torch wfs_torch;

/* Borrows all that it points to. */
struct wfs_torch {
    wfs_builder *builder;
    wfs_pickle *pickle;
    bool big_endian;
    /* Where the storage called KEY lies; NULL if the file has none. */
    const wfs_extent *(*find_storage)(void *container, wfs_slice key);
    void *container;
};

/* What a persistent id says about a storage. */
typedef struct wfs_torch_storage {
    wfs_slice key;
    wfs_slice class_name;
    wfs_dtype dtype;
    uint32_t unit; /* 0 for a class that we do not know */
    bool quantised;
    uint64_t count;
    /* Old files have storages that are parts of others; `key` is then that of the whole. */
    uint64_t view_offset;
    uint64_t whole_count;
} wfs_torch_storage;

/* False if VALUE is not a storage's persistent id. */
bool wfs_torch_storage_of(const wfs_pickle *pickle, wfs_value value, wfs_torch_storage *storage);
/* Whether VALUE is a tensor or a bare storage, of a kind that can be served or not. */
bool wfs_torch_is_tensor(const wfs_pickle *pickle, wfs_value value);
/* The dicts in which an nn.Module keeps things are left out of names, as in its state_dict. */
bool wfs_torch_is_module_table(wfs_slice key);
/* Gives the builder the tensor VALUE. SPEC holds its name. */
int wfs_torch_add_tensor(const wfs_torch *torch, wfs_value value, wfs_tensor_spec spec,
                         wfs_error *error);
/* Warns of the storages and NumPy arrays in the pickle that have become no tensor. */
int wfs_torch_report_omissions(const wfs_torch *torch, wfs_error *error);
/* Gives the builder every tensor that the pickle's root leads to. */
int wfs_torch_walk(const wfs_torch *torch, wfs_error *error);
