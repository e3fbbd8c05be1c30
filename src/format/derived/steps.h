/* The steps of an X.derive.json, read and checked. weightfs(5) specifies the file. */
#pragma once

#include "base/glob.h"
#include "decode/dtype.h"
#include "format/io/json_scan.h"
#include "source/source.h"

typedef enum wfs_step_kind {
    WFS_STEP_ADD,
    WFS_STEP_DROP,
    WFS_STEP_RENAME,
    WFS_STEP_DEQUANTIZE,
    WFS_STEP_CAST,
    WFS_STEP_METADATA,
} wfs_step_kind;

/* Points into its derivation. */
typedef struct wfs_step {
    wfs_step_kind kind;
    const char *path;    /* to add */
    const char *pattern; /* NULL for all */
    wfs_glob glob;
    wfs_glob new_name;
    wfs_dtype dtype;
    json_t *metadata;
} wfs_step;

/* Zero is an empty one. */
typedef struct wfs_derivation {
    json_t *root;
    wfs_step *steps;
    size_t count;
} wfs_derivation;

void wfs_derivation_clear(wfs_derivation *derivation);
int wfs_derivation_read(wfs_derivation *derivation, wfs_source *source, wfs_error *error);

/* Puts the file's PATH and the number of step INDEX before the message in ERROR. */
int wfs_fail_at_step(const char *path, size_t index, wfs_error *error);
