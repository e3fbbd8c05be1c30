/* Loads a pickle as values, with every call left unmade. */
#pragma once

#include "format/pytorch/pickle_input.h"
#include "format/pytorch/pickle_values.h"

/* Reads the next pickle of INPUT, and leaves that just past it. */
int wfs_pickle_load(wfs_pickle *pickle, wfs_pickle_input *input, wfs_error *error);
