/* Puts the elements of a strided tensor in row-major order. */
#pragma once

#include "decode/decoder_type.h"
#include "source/source.h"

/* An element has UNIT bytes. OFFSET and LENGTH count bytes of the ordered tensor, and need not
 * fall between elements. */
int wfs_gather_read(const wfs_stored *stored, uint64_t unit, wfs_source *source, uint64_t offset,
                    void *to, size_t length, wfs_error *error);
