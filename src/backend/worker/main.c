/* The worker process: runs each job on a thread of its own, on the CUDA back end. */
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "backend/worker/client.h"
#include "backend/worker/wire.h"
#include "layout/wire.h"
#include "os/daemonize.h"
#include "os/socket.h"
#include "os/threads.h"

typedef struct worker {
    wfs_greeting greeting;
    wfs_account account;
    /* Held while the back end is made or asked for its memory. If the driver hangs there, only one
     * thread does, however many questions come. */
    pthread_mutex_t asking;
    _Atomic(wfs_backend *) backend;
    atomic_size_t busy;
} worker;

/* One job. Its thread owns it. */
typedef struct connection {
    worker *owner;
    int socket;
    wfs_report report;
    wfs_job_outcome outcome;
} connection;

static int ask_memory(connection *c, wfs_error *error)
{
    worker *w = c->owner;
    w->greeting.settings.owns_gpu = true;
    if (!w->backend)
        w->backend =
            wfs_cuda_backend_new(&w->greeting.device, &w->greeting.settings, w->account, error);
    wfs_backend *backend = w->backend;
    c->outcome.has_no_gpu = !backend;
    if (!backend)
        return -error->code;
    return backend->memory(backend, &c->outcome.memory, NULL, error);
}

/* Makes the back end if there is none yet, and fills in the outcome's memory. */
static int ask_in_turn(connection *c, wfs_error *error)
{
    while (pthread_mutex_trylock(&c->owner->asking) != 0)
        if (poll(&(struct pollfd){c->socket, POLLRDHUP}, 1, 1) > 0)
            return wfs_fail_stopped(error);
    int result = ask_memory(c, error);
    pthread_mutex_unlock(&c->owner->asking);
    return result;
}

/* Returns a descriptor for a load. */
static int run_job(connection *c, const wfs_job *job, wfs_error *error)
{
    if (job->operation == WFS_OPERATION_MEMORY)
        return ask_in_turn(c, error);
    WFS_AUTO(wfs_transfer) transfer = {.target_count = job->target_count, .done = job->done};
    if (job->operation != WFS_OPERATION_UNPIN)
        WFS_TRY(wfs_layout_receive(c->socket, &transfer.layout, error));
    WFS_TRY(
        wfs_wire_get(c->socket, &transfer.targets, job->target_count, sizeof(wfs_target), error));
    if (!c->owner->backend)
        WFS_TRY(ask_in_turn(c, error));
    wfs_backend *backend = c->owner->backend;
    if (job->operation == WFS_OPERATION_UNPIN) {
        backend->unpin(backend, NULL);
        return 0;
    }
    wfs_progress_hook progress = {wfs_report_progress, &c->socket};
    wfs_buffers buffers = {job->buffers, job->buffer_count};
    int result;
    if (job->operation == WFS_OPERATION_LOAD)
        result = backend->load(backend, &transfer, job->size, -1, &progress, error);
    else
        result = backend->copy(backend, &transfer, &buffers, &progress, error);
    c->report.done = transfer.done;
    c->outcome.traffic = transfer.traffic;
    return result;
}

static void *serve(void *argument)
{
    WFS_AUTOFREE connection *c = argument;
    WFS_AUTOCLOSE int socket = c->socket;
    wfs_job job;
    bool received = wfs_packet_receive(socket, &job, sizeof(job), NULL) == 0;
    int result = received ? run_job(c, &job, &c->report.error) : -EPIPE;
    wfs_backend *backend = c->owner->backend;
    if (result >= 0)
        c->report.error = (wfs_error){0};
    else if (result != -ECANCELED && backend)
        c->outcome.broken = backend->memory(backend, &c->outcome.memory, NULL, NULL) < 0;
    c->owner->busy--;

    WFS_AUTOCLOSE int fd = result >= 0 && job.operation == WFS_OPERATION_LOAD ? result : -1;
    c->report.is_final = true;
    if (received && wfs_packet_send(socket, &c->report, sizeof(c->report), -1) == 0)
        wfs_packet_send(socket, &c->outcome, sizeof(c->outcome), fd);
    return NULL;
}

static void accept_jobs(worker *w)
{
    char byte;
    int socket;
    while (wfs_packet_receive(WFS_CONTROL_FD, &byte, 1, &socket) == 0) {
        connection *c = malloc(sizeof(*c));
        if (c)
            *c = (connection){w, socket};
        w->busy++;
        if (!c || wfs_thread_start(NULL, serve, c, NULL) < 0) {
            w->busy--;
            free(c);
            close(socket);
        }
    }
}

int wfs_worker_main(void)
{
    /* An inherited /dev/fuse would keep a dead mount from being noticed. */
    wfs_close_all_but(WFS_CONTROL_FD, -1);
    /* A terminal's signals reach the whole process group; the daemon decides when we end. */
    signal(SIGINT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    prctl(PR_SET_NAME, "weightfs-gpu");
    wfs_greeting greeting;
    WFS_AUTOCLOSE int host_budget_fd = -1;
    void *host_budget =
        wfs_packet_receive(WFS_CONTROL_FD, &greeting, sizeof(greeting), &host_budget_fd) < 0
            ? MAP_FAILED
            : mmap(NULL, sizeof(wfs_host_budget), PROT_READ | PROT_WRITE, MAP_SHARED,
                   host_budget_fd, 0);
    if (host_budget == MAP_FAILED) {
        wfs_log("only the daemon starts " WFS_WORKER_ARGUMENT);
        return 2;
    }
    worker w = {.greeting = greeting,
                .account = {host_budget, (unsigned)greeting.account},
                .asking = PTHREAD_MUTEX_INITIALIZER};
    accept_jobs(&w);
    /* The daemon has died. Its clients have been told so, and nothing more may reach their memory.
     */
    if (w.busy)
        _exit(1);
    wfs_backend *backend = w.backend;
    if (backend)
        backend->free(backend);
    return 0;
}
