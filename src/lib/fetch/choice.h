/* Which of a store's files make up a model: those of one checkpoint, or of one for each component
 * of a pipeline, and the small files beside them that hold no weights. */
#pragma once

#include "base/pool.h"
#include "source/stores/remote_store.h"

/* Set the first two members. It owns the rest, and the entries' strings. */
typedef struct wfs_choice {
    wfs_store *store;
    bool wants_weights;
    const char *directory;     /* the real path that was named, or the directory of that file */
    wfs_remote_entry *entries; /* each once, in the order of their names */
    size_t count;
    wfs_pool pool;
} wfs_choice;

void wfs_choice_clear(wfs_choice *choice);
/* PATH is a real path in the store. */
int wfs_choose_files(wfs_choice *choice, const char *path, wfs_error *error);
