/* Threads that work on one job, placed as numa= says. They receive no signals but their own faults.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "base/error.h"
#include "os/numa.h"

/* Zero has no threads. */
typedef struct wfs_thread_group {
    struct wfs_member *members;
    size_t count;
} wfs_thread_group;

/* Adds threads that run WORK(CONTEXT) until there are COUNT, or as many as the system allows; fails
 * only if that is none. NUMA and CONTEXT are borrowed until the group is cleared. */
int wfs_thread_group_start(wfs_thread_group *group, size_t count, const wfs_numa *numa,
                           void (*work)(void *), void *context, wfs_error *error);
/* Waits for the threads. */
void wfs_thread_group_clear(wfs_thread_group *group);

/* Starts one thread, which is detached if THREAD is NULL. */
int wfs_thread_start(pthread_t *thread, void *(*run)(void *), void *context, wfs_error *error);

/* Those that this thread and the ones that it starts can keep busy. */
typedef struct wfs_processors {
    size_t count;
    bool is_quota; /* the cgroup's quota sets the count, and not the CPU mask */
} wfs_processors;

wfs_processors wfs_processors_find(void);
/* Those of the whole machine that run no thread just now. */
size_t wfs_idle_processors(void);
