#include "os/threads.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "os/cgroup.h"

struct wfs_member {
    struct wfs_member *next;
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
    /* A fault whose signal is blocked kills the process without its crash handler's report. */
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    for (size_t i = 0; i < WFS_COUNT(faults); i++)
        sigdelset(&all, faults[i]);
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
    for (; group->count < count; group->count++) {
        WFS_AUTOFREE struct wfs_member *member = malloc(sizeof(*member));
        if (!member)
            return group->count ? 0 : wfs_fail_memory(error);
        *member = (struct wfs_member){.next = group->members,
                                      .rank = group->count,
                                      .numa = numa,
                                      .work = work,
                                      .context = context};
        int result = wfs_thread_start(&member->thread, run_member, member, error);
        if (result < 0)
            return group->count ? 0 : result;
        group->members = WFS_STEAL(member);
    }
    return 0;
}

void wfs_thread_group_clear(wfs_thread_group *group)
{
    while (group->members) {
        WFS_AUTOFREE struct wfs_member *member = group->members;
        group->members = member->next;
        pthread_join(member->thread, NULL);
    }
    group->count = 0;
}

wfs_processors wfs_processors_find(void)
{
    cpu_set_t allowed;
    uint64_t count;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0)
        count = (uint64_t)CPU_COUNT(&allowed);
    else
        count = (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota = wfs_cgroup_processors();
    return (wfs_processors){.count = wfs_max(wfs_min(count, quota), 1), .is_quota = quota < count};
}

/* The fourth word of the file is RUNNING/ALL. */
size_t wfs_idle_processors(void)
{
    char text[128] = "";
    WFS_AUTOCLOSE int fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, text, sizeof(text) - 1) <= 0)
        return 0;
    unsigned long running;
    if (sscanf(text, "%*s %*s %*s %lu/", &running) != 1) /* NOLINT(cert-err34-c): the kernel's */
        return 0;
    return wfs_sub_sat((uint64_t)sysconf(_SC_NPROCESSORS_ONLN), running);
}
