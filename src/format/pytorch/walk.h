/* Finds the tensors in a pickle, and names each by the keys and positions that lead to it.
 *
 * walk.c follows containers and objects; tensor.c knows what torch and NumPy pickle as tensors, and
 * comes back here for those that hold others. */
#pragma once

#include "format/pytorch/storage.h"

/* Gives the builder every tensor that the pickle's root leads to, and names those that it cannot.
 * FOUND, unless NULL, receives the count of both. */
int wfs_torch_walk(const wfs_torch *torch, size_t *found, wfs_error *error);

typedef struct wfs_walk {
    const wfs_torch *torch;
    const wfs_pickle *pickle;
    wfs_error *error;
    bool counting; /* the first pass builds no tensor, so that too many are refused cheaply */
    size_t found;  /* served or not */
    wfs_text name;
    size_t segments;
    bool plain_key; /* the name is one string key at the top, and so is nobody's invention */
    size_t depth;
    bool in_attribute; /* of a tensor */
    wfs_whole part_of;
    size_t notes;
    /* The entries at the top that are named as a model's weights usually are, and hold tensors. */
    size_t subtrees;
    const char *subtree;
    size_t subtree_first;
    size_t subtree_end;
    bool optimizer;
} wfs_walk;

/* The present name, as a place to come back to. */
typedef struct wfs_walk_mark {
    size_t length;
    size_t segments;
} wfs_walk_mark;

/* SEGMENT may be NULL, which adds none. */
wfs_walk_mark wfs_walk_push(wfs_walk *walk, const char *segment);
void wfs_walk_pop(wfs_walk *walk, wfs_walk_mark mark);
/* Visits VALUE under one more SEGMENT, or under the present name. */
int wfs_walk_below(wfs_walk *walk, const char *segment, wfs_value value);
/* Visits the members of an object's STATE under the present name. */
int wfs_walk_state(wfs_walk *walk, wfs_value state);
/* Counts a tensor of the present name, and describes that in SPEC. */
int wfs_walk_count(wfs_walk *walk, wfs_tensor_spec *spec);
int wfs_walk_take_steps(wfs_walk *walk, uint64_t count);

/* In tensor.c. A tensor here may be of any kind, a bare storage, or an array of numbers. */
bool wfs_torch_is_tensor(const wfs_torch *torch, wfs_value value);
/* Its attributes are visited too if WITH_ATTRIBUTES. */
int wfs_walk_tensor(wfs_walk *walk, wfs_value value, bool with_attributes);

/* In omissions.c. The dicts in which an nn.Module keeps things are left out of names, as in its
 * state_dict. */
bool wfs_torch_is_module_table(wfs_slice key);
/* Takes the data that VALUE leads to as accounted for. */
void wfs_torch_dismiss(const wfs_pickle *pickle, wfs_value value);
/* Warns of the storages and arrays in the pickle that no name leads to. */
int wfs_torch_report_omissions(const wfs_torch *torch, wfs_error *error);
