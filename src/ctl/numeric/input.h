/* A checkpoint whose values are looked at, with its separate scales applied unless --raw is given.
 */
#pragma once

#include "base/json.h"
#include "ctl/command.h"

/* Zero is closed. */
typedef struct wfs_input {
    wfs_checkpoint *checkpoint;
    const wfs_manifest *stored;
    wfs_manifest *shown;
} wfs_input;

void wfs_input_clear(wfs_input *input);
/* Opens path number WHICH. Fails if it has no tensors, so that nothing passes for a result. */
int wfs_input_open(wfs_input *input, const wfs_arguments *arguments, size_t which,
                   wfs_error *error);
/* Says what is left out, and what was done with scales: in JSON's open array, or on stderr if that
 * is NULL. */
void wfs_input_warn(const wfs_input *input, wfs_json *json);
