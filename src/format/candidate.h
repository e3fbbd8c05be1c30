/* The files that make up one checkpoint, before any of them is parsed.
 *
 * Immutable once its catalog is built, reference-counted, and the owner of all it points to. */
#pragma once

#include "format/listing.h"
#include "format/model.h"

typedef struct wfs_candidate {
    wfs_refs refs;
    const char *name;
    const char *directory; /* a real path */
    wfs_dirent *files;     /* the shards in order, then the index if there is one */
    size_t file_count;
    size_t shard_count;
    const char *problem; /* why it cannot be read, if that is known already */
    const char *warning;
    uint64_t version; /* changes when the files do; never 0 */
    wfs_pool pool;
} wfs_candidate;

/* NULL when memory runs out. */
wfs_candidate *wfs_candidate_new(const char *directory, const char *name);
/* A checkpoint of FILE alone, whatever set that may belong to. */
wfs_candidate *wfs_candidate_single(const char *directory, const wfs_dirent *file);
wfs_candidate *wfs_candidate_ref(wfs_candidate *candidate);
void wfs_candidate_unref(wfs_candidate *candidate);
WFS_DEFINE_AUTOPTR(wfs_candidate, wfs_candidate_unref)

/* For building one; each returns false when memory runs out. */
bool wfs_candidate_add_shard(wfs_candidate *candidate, const wfs_dirent *file);
bool wfs_candidate_add_index(wfs_candidate *candidate, const wfs_dirent *file);
/* The first problem stays. */
bool wfs_candidate_set_problem(wfs_candidate *candidate, const wfs_error *problem);
void wfs_candidate_seal(wfs_candidate *candidate);

bool wfs_candidate_equal(const wfs_candidate *a, const wfs_candidate *b);
bool wfs_candidate_has_file(const wfs_candidate *candidate, const char *name);
/* Whether one of its files has not answered yet, so that nothing about it is certain. */
bool wfs_candidate_is_pending(const wfs_candidate *candidate);
/* The path that stands for the whole: the index, or the first shard. The caller frees it. */
char *wfs_candidate_path(const wfs_candidate *candidate);

/* The version of FILE that was listed, or an error that says why it cannot be read. */
wfs_source *wfs_dirent_source(const char *directory, const wfs_dirent *file, wfs_error *error);

/* Parses every shard. Fails unless the checkpoint can be served whole. */
wfs_model *wfs_candidate_parse(const wfs_candidate *candidate, wfs_error *error);
