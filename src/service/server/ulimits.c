#include "service/server/ulimits.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/size.h"

/* The C library has neither these nor their system calls. */
#define IOPRIO_WHO_PROCESS 1
#define IOPRIO_FROM_NICENESS 0
#define MEMORY_POLICY_DEFAULT 0
/* As many as Linux can be built for. */
#define MAX_CPUS 8192

static const struct {
    int resource;
    int code; /* with which it fails a request */
    const char *option;
} limits[] = {
    {RLIMIT_NOFILE, EMFILE, "-n"}, {RLIMIT_FSIZE, EFBIG, "-f"},  {RLIMIT_AS, ENOMEM, "-v"},
    {RLIMIT_DATA, ENOMEM, "-d"},   {RLIMIT_NPROC, EAGAIN, "-u"}, {RLIMIT_MEMLOCK, 0, "-l"},
    {RLIMIT_CPU, 0, "-t"},         {RLIMIT_NICE, 0, "-e"},
};

/* Only a privileged process can go back up to the hard limits of init. */
void wfs_ulimits_raise(void)
{
    /* A copy on "cpu" is a file, and one that is too large must not end the others. */
    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < WFS_COUNT(limits); i++) {
        int resource = limits[i].resource;
        struct rlimit own;
        struct rlimit usual;
        if (getrlimit(resource, &own) < 0)
            continue;
        setrlimit(resource, &(struct rlimit){own.rlim_max, own.rlim_max});
        if (prlimit(1, resource, NULL, &usual) == 0 && usual.rlim_max > own.rlim_max)
            setrlimit(resource, &(struct rlimit){usual.rlim_max, usual.rlim_max});
    }
}

void wfs_scheduling_reset(void)
{
    /* Init's mask rather than all processors, some of which may be isolated for other work. */
    cpu_set_t usual[MAX_CPUS / CPU_SETSIZE];
    if (sched_getaffinity(1, sizeof(usual), usual) == 0)
        sched_setaffinity(0, sizeof(usual), usual);
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    setpriority(PRIO_PROCESS, 0, 0);
    syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_FROM_NICENESS);
    syscall(SYS_set_mempolicy, MEMORY_POLICY_DEFAULT, NULL, 0);
}

const char *wfs_ulimit_to_blame(int code, pid_t client)
{
    for (size_t i = 0; i < WFS_COUNT(limits); i++) {
        struct rlimit own;
        struct rlimit theirs;
        if (limits[i].code == code && getrlimit(limits[i].resource, &own) == 0 &&
            prlimit(client, limits[i].resource, NULL, &theirs) == 0 &&
            theirs.rlim_max > own.rlim_max)
            return limits[i].option;
    }
    return NULL;
}
