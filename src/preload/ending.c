/* Under -v, holds up the program's exit until the report is written, so that whoever waits for the
 * program finds that there. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload/interpose.h"
#include "preload/run_stats.h"

static struct {
    pid_t program; /* 0 in its descendants, but for those that only fork */
    char stats[WFS_RUN_STATS_NAME_SIZE];
    void (*next_exit)(int);
} ending;

/* A signal handler may call _exit, and can look nothing up. */
__attribute__((constructor)) static void prepare(void)
{
    ending.next_exit = wfs_libc_dlsym()(RTLD_NEXT, "_exit");
    const char *name = getenv(WFS_RUN_STATS_VARIABLE);
    char prefix[16];
    int length = snprintf(prefix, sizeof(prefix), "%d ", getpid());
    if (name && strncmp(name, prefix, (size_t)length) == 0) {
        snprintf(ending.stats, sizeof(ending.stats), "%s", name);
        ending.program = getpid();
    }
}

__attribute__((destructor)) static void end_by_exit(void)
{
    if (ending.program != getpid())
        return;
    /* exit would do this next, and the report is to follow all that the program writes. */
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
        funlockfile(stdout);
    }
    wfs_run_stats_end(ending.stats);
}

/* Shells end in this way. */
WFS_EXPORTED void _exit(int status)
{
    if (ending.program == getpid())
        wfs_run_stats_end(ending.stats);
    if (ending.next_exit)
        ending.next_exit(status);
    for (;;)
        syscall(SYS_exit_group, status);
}
