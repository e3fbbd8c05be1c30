/* A parsed checkpoint: which tensors it holds and where their bytes are.
 *
 * A model is immutable and reference-counted, so any thread reads it without a lock. It owns
 * everything that its members point to. */
#pragma once

#include <weightfs/checkpoint.h>
#include <weightfs/ioctl.h>

#include "core/dtype.h"
#include "core/hash.h"
#include "core/pool.h"
#include "core/text.h"
#include "core/transfer.h"

/* What cudaMalloc promises, so that kernels treat a tensor in a layout like any other. */
#define WFS_LAYOUT_ALIGNMENT 256

typedef struct wfs_item {
    wfs_tensor tensor;
    const char *file;           /* its name under tensors/ */
    const wfs_decoder *decoder; /* NULL for a plain copy */
    uint64_t source_offset;     /* of a plain copy; else just its place in the order of data */
    uint32_t source;
    uint16_t dtype;        /* a wfs_dtype */
    bool made_up_name : 1; /* joined from keys, so it gives way if another tensor has that name */
    bool numpy_dtype : 1;  /* its dtype is NumPy's own name for a type that we have no name for */
    bool in_subtree : 1;
} wfs_item;

typedef struct wfs_metadatum {
    const char *key;
    size_t key_length;
    const char *json; /* the value, as valid JSON without control characters */
} wfs_metadatum;

typedef struct wfs_model {
    wfs_refs refs;
    const char *format;
    uint64_t version;
    uint64_t layout_size;
    bool irregular;      /* served, but the format's reference reader would refuse it */
    bool training_state; /* an optimizer's, by its content */
    const char *subtree; /* the one key at the top of a pickle that holds the model, or NULL */
    wfs_item *items;     /* shard by shard, each in the order of its data */
    size_t item_count;
    wfs_source **sources;
    size_t source_count;
    wfs_source *index; /* or NULL */
    wfs_metadatum *metadata;
    size_t metadata_count;
    char **warnings;
    size_t warning_count;
    char **omissions; /* the warnings that are about tensor data which is not served */
    size_t omission_count;
    wfs_table by_name;
    wfs_table by_file;
    wfs_pool pool;
} wfs_model;

wfs_model *wfs_model_new(uint64_t version);
wfs_model *wfs_model_ref(wfs_model *model);
void wfs_model_unref(wfs_model *model);
WFS_DEFINE_AUTOPTR(wfs_model, wfs_model_unref)

/* -ESTALE unless every path of the model still names the version that was parsed. */
int wfs_model_check_paths(const wfs_model *model, wfs_error *error);

/* Appends LENGTH bytes from OFFSET in ITEM to LAYOUT, at AT. */
int wfs_model_place(const wfs_model *model, const wfs_item *item, uint64_t offset, uint64_t length,
                    wfs_layout *layout, uint64_t at, wfs_error *error);
/* The same for all of ITEM as float32, at the end of LAYOUT. Its dtype is one that widens. */
int wfs_model_place_widened(const wfs_model *model, const wfs_item *item, wfs_layout *layout,
                            wfs_error *error);
uint64_t wfs_item_widened_size(const wfs_item *item);
/* Whether the bytes lie inside tensor number TENSOR, or inside WFS_LAYOUT. */
int wfs_model_check_piece(const wfs_model *model, uint64_t tensor, uint64_t offset, uint64_t length,
                          wfs_error *error);
/* Appends those bytes to the end of LAYOUT. */
int wfs_model_add_piece(const wfs_model *model, uint64_t tensor, uint64_t offset, uint64_t length,
                        wfs_layout *layout, wfs_error *error);
