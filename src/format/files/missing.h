/* The files that a checkpoint lacks, gathered so that one message names them all. */
#pragma once

#include "base/error.h"
#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"

/* Owns all that it points to. Zero has no names. */
typedef struct wfs_missing {
    char **names;
    size_t count;
    wfs_table by_name;
    wfs_pool pool;
} wfs_missing;

void wfs_missing_clear(wfs_missing *missing);
/* NAME counts once, however often it is added. */
int wfs_missing_add(wfs_missing *missing, wfs_slice name, wfs_error *error);
/* Fails if there are any. They are relative to the directory that the file PATH lies in. */
int wfs_missing_report(wfs_missing *missing, const char *path, wfs_error *error);
