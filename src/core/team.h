/* Threads that work on one job, placed as numa= says. No thread made here receives signals. */
#pragma once

#include <pthread.h>

#include "core/error.h"
#include "core/numa.h"

typedef struct wfs_team {
    struct wfs_member *members;
    size_t count;
} wfs_team;

/* Runs WORK(CONTEXT) on COUNT threads, or on as many as the system allows; fails only if that is
 * none. NUMA and CONTEXT are borrowed until the team is cleared. */
int wfs_team_start(wfs_team *team, size_t count, const wfs_numa *numa, void (*work)(void *),
                   void *context, wfs_error *error);
/* Waits for the threads. */
void wfs_team_clear(wfs_team *team);

/* Starts one thread, which is detached if THREAD is NULL. */
int wfs_thread_start(pthread_t *thread, void *(*run)(void *), void *context, wfs_error *error);

/* The processors that this process can keep busy, given its affinity and its cgroup's quota. */
size_t wfs_processor_count(void);
