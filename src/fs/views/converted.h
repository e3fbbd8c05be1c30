/* The safetensors files that PyTorch checkpoints gain under aligned/. */
#pragma once

#include "fs/views/view.h"

/* Adds the converted files of a directory, after its real and derived files. */
int wfs_list_converted(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error);

/* Whether CONTENT is a converted file that leaves out or renames some of its pickle's tensors. */
bool wfs_is_partly_converted(const wfs_content *content);
