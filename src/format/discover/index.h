/* The index of a sharded checkpoint: which file holds each tensor. */
#pragma once

#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"
#include "core/source.h"

#define WFS_MAX_SHARDS 100000

/* Owns all that it points to. Zero is an empty index. */
typedef struct wfs_index {
    char **shards; /* relative paths, each once */
    size_t shard_count;
    wfs_table by_shard;
    wfs_pool pool;
} wfs_index;

/* Gets each TENSOR, which it borrows, and its SHARD, which lasts as long as the index. */
typedef int (*wfs_index_visitor)(void *context, wfs_slice tensor, const char *shard,
                                 wfs_error *error);

void wfs_index_clear(wfs_index *index);
/* VISIT may be NULL. An index may be read again, for another visitor. */
int wfs_index_read(wfs_index *index, wfs_source *source, wfs_index_visitor visit, void *context,
                   wfs_error *error);
