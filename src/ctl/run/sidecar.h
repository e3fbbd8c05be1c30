/* The process beside the program of `run`. It reads the model while the program starts, and says,
 * for -v, what it read and what became of the program's copies.
 *
 * The program takes over weightfsctl's own process, so its pid, parent, signals and job control are
 * what they would have been. The sidecar is no child of it, has a session of its own, and is the
 * only one to touch the model's path, which may hang. It ends with the program, or without -v as
 * soon as its head start is over. It writes when the program is about to exit (preload/ending.c),
 * or else as soon as that has ended. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* The lists are those of wfs_prefetch. */
typedef struct wfs_sidecar_job {
    const char *const *models;
    const char *const *arguments; /* NULL for no head start */
    bool is_verbose;
    bool shares; /* the head start goes on to the GPU */
} wfs_sidecar_job;

/* Starts it for the calling process, if there is work for it. For -v, it puts the run stats's name
 * into the environment. */
int wfs_sidecar_start(const wfs_sidecar_job *job, wfs_error *error);
