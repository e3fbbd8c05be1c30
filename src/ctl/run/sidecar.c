#include "ctl/run/sidecar.h"

#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include "base/clock.h"
#include "ctl/command.h"
#include "ctl/run/gpu_ahead.h"
#include "lib/fetch/prefetch.h"
#include "os/daemonize.h"
#include "os/process.h"
#include "os/threads.h"
#include "preload/run_stats.h"
#include "source/cache/fetchers.h"

/* Of Linux 5.3, with one number on every architecture. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
/* Milliseconds between two looks at the program, where the kernel has no pidfd. */
#define LOOK_PERIOD 50

typedef struct sidecar {
    const wfs_sidecar_job *job;
    pid_t program;
    int status; /* the program's /proc/PID/stat, which no later process of that pid answers */
    int pidfd;  /* or -1 */
    int ready;  /* under -v, a pipe for the name of the run stats; else -1 */
    wfs_run_stats *stats;
    wfs_gpu_ahead gpu;

    pthread_mutex_t lock; /* guards the rest, which is about the head start */
    wfs_prefetch_state state;
    wfs_text models; /* the state's */
    double began;
    double grew; /* when `read` last did */
    bool is_reading;
} sidecar;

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

static void report_head_start(sidecar *self)
{
    WFS_LOCK(&self->lock);
    const wfs_prefetch_state *state = &self->state;
    if (wfs_fetched_bytes)
        wfs_log("fetched %s ahead", WFS_SIZE(wfs_fetched_bytes));
    if (!state->size) {
        const char *why = "no argument names a model; --model names one";
        if (self->is_reading)
            why = "the program ended first";
        else if (*self->job->models || !self->job->arguments)
            return;
        wfs_log("read nothing ahead: %s", why);
        return;
    }
    wfs_log("read ahead %s of %s in %.2f s, and %s was cached: %s", WFS_SIZE(state->read),
            WFS_SIZE(state->size), self->grew - self->began, WFS_SIZE(state->cached),
            self->models.data ? self->models.data : "");
    if (state->obstacle)
        wfs_log("  %s", state->obstacle);
    double copied = self->stats->first_copy;
    double lead = (copied ? copied : wfs_now()) - self->grew;
    if (self->is_reading)
        wfs_log("  the program ended first");
    else if (state->read)
        wfs_log("  that was done %.2f s %s %s", fabs(lead), lead < 0 ? "after" : "before",
                copied ? "the first large copy to a GPU" : "the program ended");
}

static int note_state(void *context, const wfs_prefetch_state *state)
{
    sidecar *self = context;
    WFS_LOCK(&self->lock);
    if (state->read > self->state.read)
        self->grew = wfs_now();
    if (state->size && !self->models.length)
        wfs_text_puts(&self->models, state->models);
    self->state = *state;
    return 0;
}

static void load_ahead(void *context, const char *file)
{
    sidecar *self = context;
    wfs_gpu_ahead_add(&self->gpu, file);
}

/* Most of the program's arguments are no model, but what --model names has to be one. */
static void read_ahead(sidecar *self)
{
    const wfs_sidecar_job *job = self->job;
    wfs_error error;
    if (wfs_prefetch_each(job->models, job->arguments, note_state, job->shares ? load_ahead : NULL,
                          self, &error) < 0)
        wfs_log("cannot read ahead: %s", error.message);
    WFS_LOCK(&self->lock);
    self->is_reading = false;
}

/* A thread that waits for a hung mount may outlast the process, and would keep stderr open. */
static void end(void)
{
    close(STDERR_FILENO);
    _exit(0);
}

/* For a program that is killed, or that the library is not in. */
static void *await_program(void *context)
{
    const sidecar *self = context;
    struct pollfd ended = {self->pidfd, POLLIN};
    while (!wfs_process_has_ended(self->status))
        if (poll(&ended, 1, self->pidfd < 0 ? LOOK_PERIOD : -1) > 0)
            break;
    if (!self->stats)
        end();
    wfs_run_stats_advance(self->stats, WFS_RUN_STATS_ENDED);
    return NULL;
}

static void *await_report(void *context)
{
    sidecar *self = context;
    while (!wfs_run_stats_wait(self->stats, WFS_RUN_STATS_COUNTING))
        ;
    report(self->stats);
    report_head_start(self);
    wfs_gpu_ahead_report(&self->gpu);
    wfs_run_stats_advance(self->stats, WFS_RUN_STATS_REPORTED);
    end();
    return NULL;
}

/* Writes the run stats's name to `ready`, unless it fails. */
static bool start_counting(sidecar *self, pthread_t *thread)
{
    if (wfs_thread_start(thread, await_report, self, NULL) < 0 ||
        write(self->ready, self->stats->name, sizeof(self->stats->name)) < 0)
        return false;
    return close(self->ready) == 0;
}

static void serve(void *context)
{
    sidecar *self = context;
    bool is_verbose = self->job->is_verbose;
    pthread_t reporting;
    self->pidfd = (int)syscall(SYS_pidfd_open, self->program, 0);
    if (is_verbose && !(self->stats = make_stats(self->program)))
        return;
    if (wfs_thread_start(NULL, await_program, self, NULL) < 0 ||
        (is_verbose && !start_counting(self, &reporting)))
        return;
    if (self->job->arguments)
        read_ahead(self);
    /* The program's file system can then be unmounted once the program has left it. */
    if (chdir("/") < 0)
        return;
    wfs_gpu_ahead_wait(&self->gpu);
    if (is_verbose)
        pthread_join(reporting, NULL);
}

int wfs_sidecar_start(const wfs_sidecar_job *job, wfs_error *error)
{
    WFS_AUTOCLOSE int status = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    int ends[2] = {-1, -1};
    if (job->is_verbose && (status < 0 || pipe2(ends, O_CLOEXEC) < 0))
        return wfs_fail(error, errno, "-v cannot watch the program through /proc: %m");
    WFS_AUTOCLOSE int said = ends[0];
    sidecar self = {job,
                    getpid(),
                    status,
                    .ready = ends[1],
                    .gpu.lock = PTHREAD_MUTEX_INITIALIZER,
                    .lock = PTHREAD_MUTEX_INITIALIZER};
    self.began = self.grew = wfs_now();
    self.is_reading = job->arguments && (*job->models || *job->arguments);
    if (status >= 0 && (job->is_verbose || self.is_reading))
        wfs_detach(serve, &self, job->is_verbose || *job->models, status, self.ready);
    if (!job->is_verbose)
        return 0;
    close(ends[1]);
    char name[WFS_RUN_STATS_NAME_SIZE];
    if (TEMP_FAILURE_RETRY(read(said, name, sizeof(name))) != sizeof(name))
        return wfs_fail(error, EAGAIN, "-v cannot start its process: the system is at a limit");
    return setenv(WFS_RUN_STATS_VARIABLE, name, true) == 0 ? 0 : wfs_fail_memory(error);
}
