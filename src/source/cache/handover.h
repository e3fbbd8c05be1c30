/* For whoever makes a lasting copy of an object, after which the cache's own is needless. */
#pragma once

#include "source/cache/directory.h"

/* The disk space of what the cache has of the object NAME. */
uint64_t wfs_cache_bytes_of(const wfs_digest *name);
/* A process that has it open goes on reading it. */
void wfs_cache_drop(const wfs_digest *name);
