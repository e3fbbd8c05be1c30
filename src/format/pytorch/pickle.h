/* Loads a pickle as values, with every call left unmade. */
#pragma once

#include "format/pytorch/pickle_values.h"

/* A million tensors take about 130 MiB. */
#define WFS_MAX_PICKLE (256 * WFS_MIB)

/* Reads the pickle at byte START of TEXT. -ENODATA if the text ends first, and `end` is then the
 * least that it would need. The error's message does not name the file. */
int wfs_pickle_load(wfs_pickle *pickle, wfs_slice text, size_t start, wfs_error *error);
