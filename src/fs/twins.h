/* The safetensors files that PyTorch checkpoints gain under aligned/. */
#pragma once

#include "fs/view.h"

/* Adds the twins of a directory that has no file named as safetensors, after its real files. */
int wfs_list_twins(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error);

/* Whether CONTENT is a file of a twin that leaves out or renames some of its pickle's tensors. */
bool wfs_is_partial_twin(const wfs_content *content);
