#include "os/threads.h"

#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "os/cgroup.h"

struct wfs_member {
    pthread_t thread;
    size_t rank;
    const wfs_numa *numa;
    void (*work)(void *);
    void *context;
};

int wfs_thread_start(pthread_t *thread, void *(*run)(void *), void *context, wfs_error *error)
{
    sigset_t all;
    sigset_t before;
    pthread_t started;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(&started, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result)
        return wfs_fail(error, result, "cannot start a thread: %s", strerror(result));
    if (thread)
        *thread = started;
    else
        pthread_detach(started);
    return 0;
}

static void *run_member(void *argument)
{
    struct wfs_member *member = argument;
    wfs_numa_place_thread(member->numa, member->rank);
    member->work(member->context);
    return NULL;
}

int wfs_thread_group_start(wfs_thread_group *group, size_t count, const wfs_numa *numa,
                           void (*work)(void *), void *context, wfs_error *error)
{
    *group = (wfs_thread_group){.members = calloc(count, sizeof(*group->members))};
    if (!group->members)
        return wfs_fail_memory(error);
    for (; group->count < count; group->count++) {
        struct wfs_member *member = &group->members[group->count];
        *member = (struct wfs_member){
            .rank = group->count, .numa = numa, .work = work, .context = context};
        int result = wfs_thread_start(&member->thread, run_member, member, error);
        if (result < 0)
            return group->count ? 0 : result;
    }
    return 0;
}

void wfs_thread_group_clear(wfs_thread_group *group)
{
    for (size_t i = 0; i < group->count; i++)
        pthread_join(group->members[i].thread, NULL);
    free(group->members);
    *group = (wfs_thread_group){0};
}

size_t wfs_processor_count(void)
{
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return wfs_max(wfs_min((uint64_t)count, wfs_cgroup_processors()), 1);
}
