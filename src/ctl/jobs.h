/* A command's parallel loops: on all processors, and under one progress bar. */
#pragma once

#include <stdatomic.h>

#include "ctl/output.h"

/* Set the first five members, and leave the rest zero. It may be run again, and the bar goes on. */
typedef struct wfs_jobs {
    /* Sets DONE to its share of `total`. SCRATCH is its thread's own, and starts as zeros. */
    int (*run)(void *context, uint64_t number, void *scratch, uint64_t *done, wfs_error *error);
    void *context;
    size_t scratch_size;
    void (*clear_scratch)(void *scratch); /* or NULL */
    uint64_t total;
    _Atomic uint64_t done;
    wfs_bar bar; /* the caller's alone */
} wfs_jobs;

/* Takes the bar off the screen. */
void wfs_jobs_clear(wfs_jobs *jobs);
/* Runs jobs 0 to COUNT - 1, starting them in order. After a failure no more are started. */
int wfs_jobs_run(wfs_jobs *jobs, uint64_t count, wfs_error *error);
