/* Applies scales that are separate tensors, as a wfs_scaling describes them. */
#pragma once

#include "decode/decoder.h"

bool wfs_scaling_is_sound(const wfs_decoder *decoder);
/* Gives COUNT elements from number FIRST on. */
int wfs_scale_read(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t first,
                   size_t count, void *to, wfs_error *error);
