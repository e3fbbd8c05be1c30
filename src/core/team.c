#include "core/team.h"

#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "core/cgroup.h"
#include "core/size.h"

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

int wfs_team_start(wfs_team *team, size_t count, const wfs_numa *numa, void (*work)(void *),
                   void *context, wfs_error *error)
{
    *team = (wfs_team){.members = calloc(count, sizeof(*team->members))};
    if (!team->members)
        return wfs_fail_memory(error);
    for (; team->count < count; team->count++) {
        struct wfs_member *member = &team->members[team->count];
        *member = (struct wfs_member){
            .rank = team->count, .numa = numa, .work = work, .context = context};
        int result = wfs_thread_start(&member->thread, run_member, member, error);
        if (result < 0)
            return team->count ? 0 : result;
    }
    return 0;
}

void wfs_team_clear(wfs_team *team)
{
    for (size_t i = 0; i < team->count; i++)
        pthread_join(team->members[i].thread, NULL);
    free(team->members);
    *team = (wfs_team){0};
}

size_t wfs_processor_count(void)
{
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return wfs_max(wfs_min((uint64_t)count, wfs_cgroup_processors()), 1);
}
