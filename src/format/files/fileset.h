/* The files that make up one checkpoint, before any of them is parsed.
 *
 * Immutable once its catalog is built, reference-counted, and the owner of all it points to. */
#pragma once

#include "base/pool.h"
#include "format/files/dirent.h"

typedef struct wfs_fileset {
    wfs_refs refs;
    const char *name;
    wfs_store *store;      /* that of its files */
    const char *directory; /* a real path */
    /* The shards in order, then the companions that only hold their data, then any index. */
    wfs_dirent *files;
    size_t file_count;
    size_t source_count; /* without the index */
    size_t shard_count;
    bool is_secondary; /* see wfs_claim */
    bool has_pieces;   /* the shards are ranks' files, whose tensors have to be joined */
    /* Of "NAME/" before each file's name, if the checkpoint is the subdirectory NAME; else 0. */
    size_t prefix_length;
    /* A derivation is the one shard, and its companions are the files of all that it adds. */
    bool is_derived;
    struct wfs_fileset **members; /* for each `add` */
    size_t member_count;
    wfs_dirent *directories; /* that those were found in */
    size_t directory_count;
    const char *problem; /* why it cannot be read, if that is known already */
    const char *warning;
    uint64_t version; /* changes when the files do; never 0 */
    wfs_pool pool;
} wfs_fileset;

/* NULL when memory runs out. */
wfs_fileset *wfs_fileset_new(const char *directory, const char *name);
/* A checkpoint of FILE alone, whatever set that may belong to. */
wfs_fileset *wfs_fileset_single(const char *directory, const wfs_dirent *file);
wfs_fileset *wfs_fileset_ref(wfs_fileset *fileset);
void wfs_fileset_unref(wfs_fileset *fileset);
WFS_DEFINE_AUTOPTR(wfs_fileset, wfs_fileset_unref)

/* For building one; each returns false when memory runs out. */
bool wfs_fileset_add_shard(wfs_fileset *fileset, const wfs_dirent *file);
bool wfs_fileset_add_companion(wfs_fileset *fileset, const wfs_dirent *file);
bool wfs_fileset_add_index(wfs_fileset *fileset, const wfs_dirent *file);
/* WHAT is said of its file NAME. */
bool wfs_fileset_set_warning(wfs_fileset *fileset, const char *name, const char *what);
/* The first problem stays. */
bool wfs_fileset_set_problem(wfs_fileset *fileset, const char *problem);
void wfs_fileset_seal(wfs_fileset *fileset);

/* NULL if it has none. */
static inline const wfs_dirent *wfs_fileset_index(const wfs_fileset *fileset)
{
    return fileset->file_count > fileset->source_count ? &fileset->files[fileset->source_count]
                                                       : NULL;
}

bool wfs_fileset_equal(const wfs_fileset *a, const wfs_fileset *b);
bool wfs_fileset_has_file(const wfs_fileset *fileset, const char *name);
/* The same, but not if it is only a companion. */
bool wfs_fileset_owns_file(const wfs_fileset *fileset, const char *name);
/* Whether it tells of a directory that not everyone may look into. */
bool wfs_fileset_is_guarded(const wfs_fileset *fileset);
/* Whether one of its files has not answered yet, so that nothing about it is certain. */
bool wfs_fileset_is_pending(const wfs_fileset *fileset);
