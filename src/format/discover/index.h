/* The index of a sharded checkpoint: which file holds each tensor. */
#pragma once

#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"
#include "core/source.h"

#define WFS_MAX_SHARDS 100000

typedef struct wfs_index_entry {
    wfs_slice tensor;
    uint32_t shard;
} wfs_index_entry;

/* Owns all that it points to. Zero is an empty index. */
typedef struct wfs_index {
    char **shards; /* relative paths, each once */
    size_t shard_count;
    wfs_index_entry *entries;
    size_t entry_count;
    wfs_table by_shard;
    wfs_pool pool;
} wfs_index;

void wfs_index_clear(wfs_index *index);
/* Leaves `entries` empty unless WITH_TENSORS. */
int wfs_index_read(wfs_index *index, wfs_source *source, bool with_tensors, wfs_error *error);
