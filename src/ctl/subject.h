/* A checkpoint whose values are looked at, with its separate scales applied unless --raw is given.
 */
#pragma once

#include "ctl/command.h"

/* Zero is closed. */
typedef struct wfs_subject {
    wfs_checkpoint *checkpoint;
    const wfs_manifest *stored;
    wfs_manifest *shown;
} wfs_subject;

void wfs_subject_clear(wfs_subject *subject);
/* Opens path number WHICH. Fails if it has no tensors, so that nothing passes for a result. */
int wfs_subject_open(wfs_subject *subject, const wfs_arguments *arguments, size_t which,
                     wfs_error *error);
/* Says what is left out, and what was done with scales: on stderr, or as elements of a JSON list
 * that has just been opened or has some already. */
void wfs_subject_warn(const wfs_subject *subject, wfs_text *json);
