/* The parallel loop: numbered steps, shared out among threads.
 *
 * Steps start in order, and a step that has started runs to its end. So when a loop is over, those
 * that ran are the first so many, and a caller can go on from there. The caller's own thread only
 * watches, which keeps its progress reports and its signals timely however long a step takes. It
 * runs the steps itself if there is just one, or if no thread can be had.
 *
 * For calls that may never return, see background_call.h. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "os/numa.h"

/* The members after `threads` may be zero. All pointers are borrowed until the loop is over. */
typedef struct wfs_loop {
    /* SCRATCH is its thread's own, and starts as zeros. */
    int (*step)(void *context, uint64_t number, void *scratch, wfs_error *error);
    void *context;
    uint64_t count;
    size_t threads; /* at most */
    const wfs_numa *numa;
    size_t scratch_size;
    void (*clear_scratch)(void *scratch);
    /* Called on the caller's thread every `period` seconds. True lets no more steps start. */
    bool (*watch)(void *context);
    double period;
} wfs_loop;

/* No step starts after a failure, and the error is that of the lowest number that failed. Being
 * stopped by `watch` is no failure: STARTED, unless it is NULL, says how many steps ran. */
int wfs_loop_run(const wfs_loop *loop, uint64_t *started, wfs_error *error);
