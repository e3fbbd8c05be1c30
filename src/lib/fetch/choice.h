/* Which of a store's files make up a model: those of one checkpoint, or of one for each component
 * of a pipeline, and the small files beside them that hold no weights. */
#pragma once

#include "base/pool.h"
#include "source/store.h"

typedef struct wfs_chosen_file {
    const char *path;
    wfs_stamp stamp;
} wfs_chosen_file;

/* Set the members before `directory`. It owns the rest, and the files' paths. */
typedef struct wfs_choice {
    wfs_store *store;
    bool wants_weights;
    bool wants_small_files;
    bool stays_at_top;      /* a directory without a model of its own is not searched */
    bool skips_components;  /* those that are broken or ambiguous, instead of failing */
    const char *directory;  /* the real path that was named, or the directory of that file */
    wfs_chosen_file *files; /* component by component, and shard by shard; one may come twice */
    size_t count;
    wfs_pool pool;
} wfs_choice;

void wfs_choice_clear(wfs_choice *choice);
/* PATH is a real path in the store, but for its last name if that is a file's. */
int wfs_choose_files(wfs_choice *choice, const char *path, wfs_error *error);
