/* Mappings of source files that a GPU can read, made ready one chunk at a time.
 *
 * Nothing here touches a mapping: that would raise SIGBUS if the file were truncated. Registered
 * chunks count against host_limit=. With `pin` they stay for the next copy, and the least recently
 * used mapping gives way; without it they go with their last user. */
#pragma once

#include "backend/cuda/backend.h"

typedef struct wfs_pin wfs_pin;

uint64_t wfs_pin_chunk_size(const wfs_gpu *gpu, uint64_t file_size);
/* The mapping of a held source, or NULL if it cannot be mapped. */
wfs_pin *wfs_pin_take(wfs_gpu *gpu, wfs_source *source, int fd);
void wfs_pin_return(wfs_gpu *gpu, wfs_pin *pin);
/* The address of OFFSET, from which the GPU can read to the end of that chunk. NULL if the chunk is
 * not in the page cache, does not fit the limit, or is refused by the driver. */
char *wfs_pin_prepare(wfs_gpu *gpu, wfs_pin *pin, wfs_source *source, uint64_t offset);
/* Drops every mapping that no copy is using. */
void wfs_pins_drop(wfs_gpu *gpu);
