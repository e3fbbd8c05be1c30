/* Threads that work on one job, placed as numa= says. No thread made here receives signals. */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "os/numa.h"

typedef struct wfs_thread_group {
    struct wfs_member *members;
    size_t count;
} wfs_thread_group;

/* Runs WORK(CONTEXT) on COUNT threads, or on as many as the system allows; fails only if that is
 * none. NUMA and CONTEXT are borrowed until the group is cleared. */
int wfs_thread_group_start(wfs_thread_group *group, size_t count, const wfs_numa *numa,
                           void (*work)(void *), void *context, wfs_error *error);
/* Waits for the threads. */
void wfs_thread_group_clear(wfs_thread_group *group);

/* Starts one thread, which is detached if THREAD is NULL. */
int wfs_thread_start(pthread_t *thread, void *(*run)(void *), void *context, wfs_error *error);

/* The processors that this process can keep busy, given its affinity and its cgroup's quota. */
size_t wfs_processor_count(void);
