/* Bytes in a file, read at any offset however they are stored there. */
#pragma once

#include "decode/extent_type.h"
#include "source/source.h"

/* The SIZE bytes that CODING encodes in OUTER, which has no coding of its own. */
wfs_extent wfs_extent_coded(wfs_extent outer, wfs_coding coding, uint64_t size);
/* The low SIZE bytes of VALUE. */
wfs_extent wfs_extent_constant(uint64_t value, uint64_t size);
/* SIZE bytes from OFFSET in WHOLE, which is stored or packed. */
wfs_extent wfs_extent_part(wfs_extent whole, uint64_t offset, uint64_t size);
/* Whether an extent from anywhere can safely be read from a file of FILE_SIZE. */
bool wfs_extent_is_sound(const wfs_extent *extent, uint64_t file_size);

/* Bytes that can only be read from their start go through the cache. */
int wfs_extent_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_error *error);
/* The same for one of many reads. UNPACKER, which may be NULL, serves a packed extent. */
struct wfs_unpacker;
int wfs_extent_read_with(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                         size_t length, struct wfs_unpacker *unpacker, wfs_error *error);
/* The first LENGTH bytes, whole elements, for a header that is read once: they are not cached. */
int wfs_extent_read_start(const wfs_extent *extent, wfs_source *source, void *to, size_t length,
                          wfs_error *error);
