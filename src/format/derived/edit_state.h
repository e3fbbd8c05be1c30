/* The tensors of a checkpoint that is being edited. No byte is read: each edit changes only the
 * description of where a tensor's bytes come from.
 *
 * Messages name the tensor, and leave the file and the step to the caller. */
#pragma once

#include "decode/ops/narrow.h"
#include "format/builder.h"

typedef struct wfs_item {
    wfs_manifest_tensor stored;
    wfs_origin origin;
    uint32_t step; /* the last that gave it its name or its dtype */
    bool is_gone;
    bool is_absorbed; /* gone into a dequantised tensor */
} wfs_item;

/* The manifest, which it borrows, gains the sources and keeps all that the items point to. */
typedef struct wfs_edit_state {
    wfs_manifest *manifest;
    wfs_item *items;
    size_t count; /* with those that are gone */
    wfs_table by_name;
    uint32_t step;
    uint64_t namings; /* how often an item has been put or given a name */
} wfs_edit_state;

void wfs_edit_state_clear(wfs_edit_state *edit);

static inline wfs_slice wfs_item_name(const wfs_item *item)
{
    return (wfs_slice){item->stored.info.name, item->stored.info.name_length};
}

static inline bool wfs_item_is_cast(const wfs_item *item)
{
    return item->stored.dtype != item->origin.tensor->dtype && !item->origin.is_dequantised;
}

/* Floats that are no part of a block. */
static inline bool wfs_holds_floats(const wfs_manifest_tensor *stored)
{
    return wfs_narrower_for(stored->dtype) != NULL;
}

/* Whether the two have one rank, and the same dimensions from number FIRST on. */
bool wfs_have_one_shape(const wfs_tensor *a, const wfs_tensor *b, size_t first);
/* Puts the tensor's NAME before the message in ERROR, if that is a refusal. */
int wfs_fail_at_tensor(wfs_slice name, wfs_error *error);

/* NULL if there is none. An item's address holds until the next is put. */
wfs_item *wfs_edit_find(const wfs_edit_state *edit, wfs_slice name);
/* Makes OTHER an input of the manifest and its sources the manifest's too, and says at which number
 * they start. */
int wfs_edit_take_sources(wfs_edit_state *edit, const wfs_manifest *other, uint32_t *first,
                          wfs_error *error);
/* Makes DATA of such an input refer to those. False when memory runs out. */
bool wfs_data_move_sources(wfs_pool *pool, wfs_data *data, uint32_t first);
/* Adds tensor number INDEX of an INPUT whose sources start at FIRST, or puts it in the place of the
 * one of its name. */
int wfs_edit_put(wfs_edit_state *edit, const wfs_manifest *input, size_t index, uint32_t first,
                 wfs_error *error);
/* The same for an ITEM whose sources are the manifest's already. */
int wfs_edit_put_item(wfs_edit_state *edit, wfs_item item, wfs_error *error);
void wfs_edit_drop(wfs_edit_state *edit, wfs_item *item);
/* Brings back an ITEM that was dropped, under NAME. Fails if that is taken. */
int wfs_edit_restore(wfs_edit_state *edit, wfs_item *item, wfs_slice name, wfs_error *error);
/* Gives the manifest the tensors and their origins, without entering their names. */
int wfs_edit_finish(wfs_edit_state *edit, wfs_error *error);

/* Sets DATA to its own bytes, read as DTYPE and widened to float32 unless they are that already. */
int wfs_edit_widen(wfs_edit_state *edit, wfs_data *data, wfs_dtype dtype, wfs_error *error);
/* Makes STORED the result of an operation on COUNT OPERANDS. DECODER says which, and has its size.
 */
int wfs_edit_operate(wfs_edit_state *edit, wfs_manifest_tensor *stored, const wfs_decoder *decoder,
                     const wfs_data *operands, size_t count, wfs_error *error);
/* Sets OPERAND to the floats of STORED as DTYPE. */
int wfs_edit_operand(wfs_edit_state *edit, const wfs_manifest_tensor *stored, wfs_dtype dtype,
                     wfs_data *operand, wfs_error *error);
/* STORED holds floats, or blocks that widen. */
int wfs_edit_cast(wfs_edit_state *edit, wfs_manifest_tensor *stored, wfs_dtype dtype,
                  wfs_error *error);
