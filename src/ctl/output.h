/* What weightfsctl writes: text to stdout, and a progress bar where stderr is a terminal. */
#pragma once

#include <weightfs/checkpoint.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/json.h"
#include "format/io/json_scan.h"

/* Writes TEXT to stdout and empties it. */
int wfs_print(wfs_text *text, wfs_error *error);
/* Warns on stderr of the tensor data that CHECKPOINT lacks. */
void wfs_print_omissions(const wfs_checkpoint *checkpoint);
/* Appends a C string with whatever a terminal would act on escaped. */
void wfs_text_safe(wfs_text *text, const char *string);

/* The member KEY of a checkpoint's DESCRIPTION, or NULL. Only that is parsed: a tree of the whole
 * document would be ten times its size. */
json_t *wfs_described(const char *description, const char *key);

/* Adds the members "dtype" and "shape". */
void wfs_json_tensor_type(wfs_json *json, const wfs_tensor *tensor);
/* Opens an object with "name" and those two. */
void wfs_json_tensor(wfs_json *json, const wfs_tensor *tensor);

/* Zero is a bar that has not been drawn. */
typedef struct wfs_bar {
    bool drawn;
} wfs_bar;

/* A wfs_progress whose context is a wfs_bar. */
int wfs_bar_draw(void *bar, uint64_t done, uint64_t total);
/* Takes the bar off the screen. */
void wfs_bar_clear(wfs_bar *bar);
