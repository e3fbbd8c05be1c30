#include "ctl/commands/reporter.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "ctl/command.h"
#include "os/daemonize.h"
#include "os/process.h"
#include "os/threads.h"
#include "preload/run_stats.h"

/* Of Linux 5.3, with one number on every architecture. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
/* Milliseconds between two looks at the program, where the kernel has no pidfd. */
#define LOOK_PERIOD 50

typedef struct reporter {
    pid_t program;
    int status; /* the program's /proc/PID/stat, which no later process of that pid answers */
    int pidfd;  /* or -1 */
    wfs_run_stats *stats;
} reporter;

static wfs_run_stats *make_stats(pid_t program)
{
    int fd = memfd_create("weightfs-run-stats", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof(wfs_run_stats)) < 0)
        return NULL;
    wfs_run_stats *stats = mmap(NULL, sizeof(*stats), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    uint64_t random;
    char self[16] = ""; /* not getpid, since /proc may be another pid namespace's */
    if (stats == MAP_FAILED || getrandom(&random, sizeof(random), 0) < 0 ||
        readlink("/proc/self", self, sizeof(self) - 1) < 0)
        return NULL;
    snprintf(stats->name, sizeof(stats->name), "%d %jx /proc/%s/fd/%d", program, (uintmax_t)random,
             self, fd);
    return stats;
}

static void say_count(const char *verb, const wfs_count *count, const char *reason, int most)
{
    wfs_log("%s %s in %ju %s%s%.*s", verb, WFS_SIZE(count->bytes), (uintmax_t)count->copies,
            count->copies == 1 ? "copy" : "copies", *reason ? ": " : "", most, reason);
}

static void report(const wfs_run_stats *stats)
{
    if (!stats->accelerated.copies && !stats->left->key) {
        wfs_log("accelerated nothing: no copy to a GPU was seen");
        return;
    }
    say_count("accelerated", &stats->accelerated, "", 0);
    for (const struct wfs_left *row = stats->left; row < stats->left + WFS_RUN_STATS_REASONS; row++)
        if (row->count.copies)
            say_count("left to the driver", &row->count, row->key ? row->reason : "other reasons",
                      sizeof(row->reason));
}

/* For a program that is killed, or that the library is not in. */
static void *await_program(void *context)
{
    const reporter *self = context;
    struct pollfd ended = {self->pidfd, POLLIN};
    while (poll(&ended, 1, self->pidfd < 0 ? LOOK_PERIOD : -1) <= 0)
        if (wfs_process_has_ended(self->status))
            break;
    wfs_run_stats_advance(self->stats, WFS_RUN_STATS_ENDED);
    return NULL;
}

/* Writes the run stats's name to READY, unless it fails. */
static void serve(reporter *self, int ready)
{
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    setsid();
    /* Whoever is at the other end of a pipe sees it close when the program closes it. */
    wfs_close_all_but(self->status, ready);
    for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO; fd++)
        if (fd != self->status && fd != ready)
            close(fd);
    self->pidfd = (int)syscall(SYS_pidfd_open, self->program, 0);
    self->stats = make_stats(self->program);
    if (!self->stats || chdir("/") < 0 || wfs_thread_start(NULL, await_program, self, NULL) < 0 ||
        write(ready, self->stats->name, sizeof(self->stats->name)) < 0)
        return;
    close(ready);
    while (!wfs_run_stats_wait(self->stats, WFS_RUN_STATS_COUNTING))
        ;
    report(self->stats);
    wfs_run_stats_advance(self->stats, WFS_RUN_STATS_REPORTED);
}

/* Through a child that ends at once, and whose orphan must not come back to us. */
static void detach(reporter *self, int ready)
{
    int adopts = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &adopts);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    pid_t child = fork();
    if (child == 0) {
        if (fork() == 0)
            serve(self, ready);
        _exit(0);
    }
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    prctl(PR_SET_CHILD_SUBREAPER, adopts);
}

int wfs_reporter_start(wfs_error *error)
{
    WFS_AUTOCLOSE int status = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    int ends[2];
    if (status < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return wfs_fail(error, errno, "-v cannot watch the program through /proc: %m");
    WFS_AUTOCLOSE int said = ends[0];
    detach(&(reporter){getpid(), status}, ends[1]);
    close(ends[1]);
    char name[WFS_RUN_STATS_NAME_SIZE];
    if (TEMP_FAILURE_RETRY(read(said, name, sizeof(name))) != sizeof(name))
        return wfs_fail(error, EAGAIN, "-v cannot start its process: the system is at a limit");
    return setenv(WFS_RUN_STATS_VARIABLE, name, true) == 0 ? 0 : wfs_fail_memory(error);
}
