/* Reads an extent at any offset, whether it is stored or deflated. */
#pragma once

#include "core/decode/decoder.h"

/* Inflated bytes go through the cache. */
int wfs_extent_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_error *error);
/* The first LENGTH bytes, for a header that is read once: nothing is cached. */
int wfs_extent_read_start(const wfs_extent *extent, wfs_source *source, void *to, size_t length,
                          wfs_error *error);
