/* A checkpoint whose values are looked at, with its separate scales applied unless --raw is given.
 */
#pragma once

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
/* Says what is left out, and what was done with scales: on stderr, or as elements of a JSON list
 * that has just been opened or has some already. */
void wfs_input_warn(const wfs_input *input, wfs_text *json);
