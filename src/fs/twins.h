/* The safetensors files that PyTorch checkpoints gain under aligned/. */
#pragma once

#include "format/reader.h"
#include "fs/view.h"

/* Adds the twins of a directory that has no safetensors, after its real files. */
int wfs_list_twins(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error);

/* Whether CONTENT is a file of a twin that leaves out or renames some of its pickle's tensors. */
bool wfs_is_partial_twin(const wfs_content *content);

/* The reader that FILE's content calls for; NULL if none does, or it cannot be read. */
const wfs_reader *wfs_sniff(const char *directory, const wfs_dirent *file);
