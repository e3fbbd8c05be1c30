/* A tensor's values as NumPy prints an array of what npy/ shows. */
#pragma once

#include "ctl/numeric/values.h"

/* VALUES is open on STORED. Of a large tensor, only the corners are read. */
int wfs_array_text(wfs_text *out, wfs_values *values, const wfs_manifest_tensor *stored,
                   wfs_error *error);
