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
    WFS_STEP_AVERAGE,
    WFS_STEP_MERGE,
} wfs_step_kind;

/* Points into its derivation. */
typedef struct wfs_step {
    wfs_step_kind kind;
    json_t *paths;       /* a string, or a list of them; NULL if it names no checkpoint */
    json_t *weights;     /* the same of numbers; NULL if it gives none */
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

size_t wfs_step_path_count(const wfs_step *step);
const char *wfs_step_path(const wfs_step *step, size_t which);
/* What the checkpoint of that path is multiplied by. */
double wfs_step_weight(const wfs_step *step, size_t which);

/* Puts the file's PATH and the number of step INDEX before the message in ERROR. */
int wfs_fail_at_step(const char *path, size_t index, wfs_error *error);
