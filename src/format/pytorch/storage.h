/* A loaded pickle in its container, and where the bytes lie that its values refer to. */
#pragma once

#include "format/pytorch/pickle.h"
#include "format/pytorch/view.h"

/* What the walks through the pickles of one file have cost: the counting ones, and the others. */
typedef struct wfs_walk_cost {
    uint64_t steps[2];
    uint64_t name_bytes[2];
} wfs_walk_cost;

/* Borrows all that it points to. */
typedef struct wfs_torch {
    wfs_builder *builder;
    wfs_pickle *pickle;
    wfs_extent home; /* what the pickle was read from */
    wfs_walk_cost *cost;
    wfs_slice prefix; /* the name of its root, if it is only a part of the file */
    bool big_endian;
    /* Where the storage called KEY lies; NULL if the file has none. May be NULL. */
    const wfs_extent *(*find_storage)(void *container, wfs_slice key);
    /* In a tar, tensors too stand outside the pickle. Else NULL. */
    int (*find_view)(void *container, wfs_slice key, wfs_torch_view *view, wfs_error *error);
    void *container;
} wfs_torch;

/* The first pickle of a legacy file is a magic number. */
bool wfs_torch_is_legacy(wfs_slice start);

/* The name of a global in torch or one of its modules, or of the one that made VALUE; else empty.
 */
wfs_slice wfs_torch_name(const wfs_pickle *pickle, wfs_value value);

/* What a persistent id says about a storage. */
typedef struct wfs_storage_id {
    wfs_slice key;
    wfs_torch_type type;
    uint64_t count;
    /* Old files have storages that are parts of others; `key` is then that of the whole. */
    uint64_t view_offset;
    uint64_t whole_count;
} wfs_storage_id;

/* False if VALUE is not a storage's persistent id. */
bool wfs_storage_id_of(const wfs_pickle *pickle, wfs_value value, wfs_storage_id *id);
/* One with such an id, or one that lies in the pickle itself. */
bool wfs_torch_is_storage(const wfs_pickle *pickle, wfs_value value);
/* Sets VIEW to all of the storage VALUE, which the tensor NAME needs. */
int wfs_torch_view_storage(const wfs_torch *torch, wfs_value value, wfs_slice name,
                           wfs_torch_view *view, wfs_error *error);

/* Where VALUE, a run of bytes, lies. If they are encoded as text, only their SIZE is known, which
 * the caller expects. False if it is no such value, or cannot have that size. */
bool wfs_torch_find_bytes(const wfs_torch *torch, wfs_value value, uint64_t size,
                          wfs_region *region);
