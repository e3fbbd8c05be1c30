/* Reads files into the page cache ahead of a program, in chunks, several at once.
 *
 * Files that fit in the memory are simply read. For more than that, it has to know how far the
 * program is, whichever of its processes reads and by whatever call. So it leaves a small gap
 * unread in each chunk: once that is cached, the program has been there. The chunks behind the
 * program are dropped, and make room for the next. Left to itself, the kernel would evict the wrong
 * ones: those that only we have touched, and the program has yet to read. */
#pragma once

#include <weightfs/fetch.h>

#include "lib/fetch/choice.h"

/* Whom to tell, and what. */
typedef struct wfs_prefetch_report {
    wfs_prefetch_state state;
    wfs_prefetch_progress progress; /* or NULL */
    void *context;
    bool is_stopped;
} wfs_prefetch_report;

/* Tells of the state, and returns `is_stopped`. */
bool wfs_prefetch_stops(wfs_prefetch_report *report);

/* FILES are local, and in the order in which they are wanted. Being stopped is no failure. */
int wfs_warm_files(const wfs_chosen_file *files, size_t count, wfs_prefetch_report *report,
                   wfs_error *error);
