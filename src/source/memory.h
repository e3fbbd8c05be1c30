/* Bytes of this process's own memory, as a source without a descriptor. */
#pragma once

#include "source/source.h"

/* BYTES are borrowed, and stay as they are while the source is read. NULL when memory runs out. */
wfs_source *wfs_source_of_memory(const void *bytes, uint64_t size, const char *name);
