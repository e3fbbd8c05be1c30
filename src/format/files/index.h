/* The index of a sharded checkpoint: which file holds each tensor. */
#pragma once

#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"
#include "format/files/file_name.h"
#include "format/files/fileset.h"
#include "format/io/json_scan.h"

/* Owns all that it points to. Zero is an empty index. */
typedef struct wfs_index {
    char **shards; /* relative paths, each once */
    size_t shard_count;
    wfs_table by_shard;
    const char *warning; /* or NULL */
    /* Of a derivation: see wfs_fileset. */
    wfs_fileset **members;
    size_t member_count;
    const char **directories;
    size_t directory_count;
    wfs_pool pool;
} wfs_index;

/* Gets each TENSOR, which it borrows, and its SHARD, which lasts as long as the index. */
typedef int (*wfs_index_visitor)(void *context, wfs_slice tensor, const char *shard,
                                 wfs_error *error);

void wfs_index_clear(wfs_index *index);
/* VISIT may be NULL. An index may be read again, for another visitor. */
int wfs_index_read(wfs_index *index, wfs_source *source, wfs_index_visitor visit, void *context,
                   wfs_error *error);

/* Adds the shard NAME if it is new. The file PATH may name only those in or below its directory. */
int wfs_index_add(wfs_index *index, wfs_slice name, const char *path, wfs_error *error);
/* The same for a name that weightfs has made or checked itself. */
int wfs_index_add_own(wfs_index *index, wfs_slice name, const char *path, wfs_error *error);

/* Parses a file of JSON as users save it. WHAT it is goes into messages, as in "a manifest". */
int wfs_json_file_load(wfs_source *source, const char *what, uint64_t limit, size_t flags,
                       json_t **root, wfs_error *error);
/* Only reads it, into TEXT, which the caller frees, and points CONTENT past any BOM. */
int wfs_json_file_read(wfs_source *source, const char *what, uint64_t limit, char **text,
                       wfs_slice *content, wfs_error *error);
