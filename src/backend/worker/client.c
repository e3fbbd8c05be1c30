/* The daemon's side of a worker: starts it, hands it jobs, and ends it. */
#include "backend/worker/client.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "backend/worker/wire.h"
#include "base/clock.h"
#include "base/size.h"
#include "layout/wire.h"
#include "os/self.h"
#include "os/socket.h"

/* Even with keep=0, the requests that make up one load share a worker. */
#define MIN_IDLE 0.2

/* Seconds that a worker gets to end, and then to die. One that is stuck in the driver does neither.
 */
#define MAX_ENDING 1.0

typedef struct worker_client {
    wfs_backend base;
    wfs_greeting greeting;
    wfs_account account;
    pthread_mutex_t lock; /* guards the rest; `pid` may be read without it */
    _Atomic pid_t pid;
    int control;
    size_t jobs;
    double idle_since;
} worker_client;

/* One job, and the process that it went to. */
typedef struct call {
    worker_client *owner;
    pid_t pid;
    int socket;
    bool is_work; /* rather than a question, which does not put off the idle worker's end */
    int fd;
    wfs_report report;
    wfs_job_outcome outcome;
} call;

static bool await_end(pid_t pid)
{
    for (double deadline = wfs_now() + MAX_ENDING; wfs_now() < deadline; wfs_sleep(1e-3))
        if (waitpid(pid, NULL, WNOHANG) != 0)
            return true;
    return false;
}

static void reap(worker_client *p, bool force)
{
    if (!p->pid)
        return;
    close(p->control);
    if (force || !await_end(p->pid)) {
        kill(p->pid, SIGKILL);
        await_end(p->pid);
    }
    p->pid = 0;
    p->account.host_budget->mapped[p->account.index] = 0;
    p->account.host_budget->staging[p->account.index] = 0;
}

static int fail_gone(wfs_error *error)
{
    return wfs_fail(error, EIO, "the GPU's worker process ended; the next request starts another");
}

/* Waits for nothing: the first job finds out whether the worker can use its GPU. */
static int start(worker_client *p, wfs_error *error)
{
    int pair[2];
    pid_t pid;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
        return wfs_fail(error, errno, "cannot start the GPU's worker: %m");
    /* Spawned rather than forked: the daemon has threads, and CUDA does not survive fork. */
    int result = wfs_self_spawn(WFS_WORKER_ARGUMENT, pair[1], WFS_CONTROL_FD, &pid);
    close(pair[1]);
    if (result) {
        close(pair[0]);
        errno = result;
        return wfs_fail(error, result, "cannot start the GPU's worker: %m");
    }
    p->pid = pid;
    p->control = pair[0];
    p->idle_since = wfs_now();
    return wfs_packet_send(p->control, &p->greeting, sizeof(p->greeting), p->account.fd) < 0
               ? fail_gone(error)
               : 0;
}

static bool has_died(const worker_client *p)
{
    struct pollfd control = {p->control, POLLIN};
    return p->pid && poll(&control, 1, 0) > 0;
}

static int begin(call *c, worker_client *p, const wfs_job *job, wfs_error *error)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return wfs_fail(error, errno, "cannot reach the GPU's worker: %m");
    WFS_AUTOCLOSE int ours = pair[0];
    WFS_AUTOCLOSE int theirs = pair[1];
    WFS_LOCK(&p->lock);
    if (has_died(p))
        reap(p, true);
    if (!p->pid)
        WFS_TRY(start(p, error));
    if (wfs_packet_send(ours, job, sizeof(*job), -1) < 0 ||
        wfs_packet_send(p->control, "", 1, theirs) < 0)
        return fail_gone(error);
    p->jobs++;
    *c = (call){p, p->pid, wfs_steal_fd(&ours), job->operation != WFS_OPERATION_MEMORY, .fd = -1};
    return 0;
}

static void end_if_idle(worker_client *p)
{
    if (!p->jobs && wfs_now() - p->idle_since >= p->greeting.settings.keep + MIN_IDLE)
        reap(p, false);
}

/* A worker that has stopped answering is dead before its job's caller hears of it. */
static void call_clear(call *c)
{
    if (!c->owner)
        return;
    close(c->socket);
    wfs_cleanup_close(&c->fd);
    WFS_LOCK(&c->owner->lock);
    c->owner->jobs--;
    if ((c->outcome.broken || (c->outcome.has_no_gpu && !c->owner->jobs)) &&
        c->owner->pid == c->pid)
        reap(c->owner, true);
    if (c->is_work)
        c->owner->idle_since = wfs_now();
    /* Under a stream of questions, this is the only moment at which none is open. */
    end_if_idle(c->owner);
}

/* A transfer has to be waited for even after a stop, since it writes to somebody's memory. */
static int await(call *c, const wfs_transfer *transfer, const wfs_progress_hook *progress,
                 wfs_error *error)
{
    c->report.total = transfer ? transfer->layout.length : 0;
    wfs_waiter waiter = {c->socket, .progress = progress, .report = &c->report, .fd = &c->fd};
    int result = wfs_await_final_report(&waiter);
    waiter.progress = NULL;
    if (result == -ECANCELED) {
        c->is_work = true; /* it may be starting, and the caller is likely to ask again */
        if (!transfer)
            return wfs_fail_stopped(error);
        shutdown(c->socket, SHUT_WR);
        result = wfs_await_final_report(&waiter);
    }
    if (result < 0 || wfs_await_packet(&waiter, &c->outcome, sizeof(c->outcome)) < 0) {
        c->outcome = (wfs_job_outcome){.broken = true};
        c->report.done = 0;
        return fail_gone(error);
    }
    return c->report.error.code ? wfs_fail_with(error, &c->report.error) : 0;
}

static int run(call *c, worker_client *p, const wfs_job *job, wfs_transfer *transfer,
               const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_TRY(begin(c, p, job, error));
    int result = transfer ? wfs_layout_send(c->socket, &transfer->layout, error) : 0;
    if (result == 0 && job->target_count)
        result = wfs_wire_put(c->socket, transfer->targets, job->target_count, sizeof(wfs_target),
                              error);
    /* A worker that hung up has said why, or has died. */
    if (result < 0 && result != -EPIPE)
        return result;
    result = await(c, transfer, progress, error);
    if (transfer) {
        transfer->done = wfs_max(transfer->done, c->report.done);
        wfs_traffic_add(&transfer->traffic, &c->outcome.traffic);
    }
    return result;
}

static int copy(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_job job = {WFS_OPERATION_COPY, .done = transfer->done,
                   .target_count = transfer->target_count, .buffer_count = buffers->count};
    for (size_t i = 0; i < buffers->count; i++)
        job.buffers[i] = buffers->handles[i];
    WFS_AUTO(call) c = {0};
    return run(&c, (worker_client *)self, &job, transfer, progress, error);
}

static int load(wfs_backend *self, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_AUTO(call) c = {0};
    WFS_TRY(run(&c, (worker_client *)self, &(wfs_job){WFS_OPERATION_LOAD, size}, transfer, progress,
                error));
    return wfs_steal_fd(&c.fd);
}

static int memory(wfs_backend *self, wfs_memory *result, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    WFS_AUTO(call) c = {0};
    WFS_TRY(
        run(&c, (worker_client *)self, &(wfs_job){WFS_OPERATION_MEMORY}, NULL, progress, error));
    *result = c.outcome.memory;
    return 0;
}

static void unpin(wfs_backend *self, const wfs_progress_hook *progress)
{
    worker_client *p = (worker_client *)self;
    WFS_AUTO(call) c = {0};
    if (p->account.host_budget->mapped[p->account.index])
        run(&c, p, &(wfs_job){WFS_OPERATION_UNPIN}, NULL, progress, NULL);
}

static void destroy(wfs_backend *self)
{
    reap((worker_client *)self, false);
    free(self);
}

wfs_backend *wfs_worker_backend_new(const wfs_device *device, const wfs_settings *settings,
                                    wfs_account account, wfs_error *error)
{
    worker_client *p = malloc(sizeof(*p));
    if (!p)
        return wfs_fail_memory_null(error);
    *p = (worker_client){.base = {copy, load, memory, unpin, destroy},
                         .greeting = {*device, *settings, account.index},
                         .account = account,
                         .lock = PTHREAD_MUTEX_INITIALIZER};
    return &p->base;
}

void wfs_worker_expire(wfs_backend *backend)
{
    worker_client *p = (worker_client *)backend;
    if (pthread_mutex_trylock(&p->lock) != 0)
        return;
    if (has_died(p))
        reap(p, true);
    end_if_idle(p);
    pthread_mutex_unlock(&p->lock);
}

pid_t wfs_worker_pid(wfs_backend *backend)
{
    return ((worker_client *)backend)->pid;
}
