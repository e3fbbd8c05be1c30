/* Puts a tensor together from the boxes that it was cut into, which may lie in several files. */
#pragma once

#include "decode/decoder.h"

/* Whether OPERAND's place is a box, of as many bytes as it has, inside a whole of SIZE. */
bool wfs_place_is_sound(const wfs_operand *operand, uint64_t size);
/* Bytes that no operand gives are zeros. */
int wfs_assemble_read(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t offset,
                      void *to, size_t length, wfs_error *error);
