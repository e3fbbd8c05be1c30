#include "service/server/standalone.h"

#include <signal.h>

#include "base/log.h"
#include "os/daemonize.h"
#include "os/socket.h"
#include "service/protocol/address.h"
#include "service/server/service.h"
#include "service/server/status.h"
#include "service/server/ulimits.h"

/* Between looks for what has been idle too long. */
#define PERIOD_NS 200000000
/* Seconds for which a service that was started on demand outlives its last copy and request. */
#define LINGER 30.0
/* Seconds for which an ending service waits for its sources and its GPUs. */
#define GRACE 3

typedef struct standalone {
    wfs_service service;
    char socket[PATH_MAX];
    int ready; /* from wfs_background_fork; -1 if it runs by hand */
} standalone;

/* One that is started by hand has options, so it replaces one on demand that holds nothing, or
 * that only stood in for it. */
static bool gives_way(void *context)
{
    standalone *self = context;
    if (self->ready < 0)
        return false;
    return wfs_residents_are_none(&self->service.table) || wfs_address_is_reserved(self->socket);
}

/* A hard limit that it has from its starter can only be left behind: without its socket it ends,
 * and the client starts another. */
static void revise_failure(void *context, const wfs_exchange *exchange, wfs_error *error)
{
    standalone *self = context;
    const char *option = wfs_ulimit_to_blame(error->code, wfs_socket_peer(exchange->socket).pid);
    if (self->ready < 0 || !option)
        return;
    wfs_error cause = *error;
    if (wfs_residents_are_idle(&self->service.table)) {
        wfs_listener_unlink(wfs_server_listener(exchange->server));
        wfs_error_set(error, EPIPE, "%s", cause.message);
        return;
    }
    wfs_error_set(error, cause.code,
                  "%s; the service, pid %d, has the lower `ulimit %s` of the process that started "
                  "it, and stays for the copies that are held or kept",
                  cause.message, getpid(), option);
}

static void describe(void *context, wfs_text *json)
{
    standalone *self = context;
    wfs_status_write(&self->service.table, &(wfs_status){self->socket}, true, json);
}

/* Copies that nobody can ask for are of no use, so it ends with its socket's name too. */
static int run(standalone *self, const sigset_t *endings, wfs_error *error)
{
    wfs_service *service = &self->service;
    double linger = service->devices.settings.tuning.linger;
    while (sigtimedwait(endings, NULL, &(struct timespec){.tv_nsec = PERIOD_NS}) < 0) {
        wfs_residents_expire(&service->table);
        if (!wfs_listener_is_reachable(wfs_server_listener(service->server)))
            return self->ready >= 0
                       ? 0
                       : wfs_fail(error, ENOENT, "%s: the socket was removed, so the service ends",
                                  self->socket);
        if (self->ready >= 0 && wfs_server_retire(service->server, linger > 0 ? linger : LINGER))
            break;
    }
    return 0;
}

static int open_and_run(standalone *self, const wfs_settings *settings, const char *socket,
                        wfs_error *error)
{
    wfs_service *service = &self->service;
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGHUP);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    WFS_TRY(wfs_service_address(socket, self->socket, error));
    if (chdir("/") < 0)
        return wfs_fail(error, errno, "/: %m");
    WFS_TRY(wfs_service_open(
        service, settings, (wfs_service_owner){gives_way, describe, self, revise_failure}, error));
    if (self->ready >= 0)
        wfs_log_open_file(self->socket);
    if (!(service->server = wfs_service_listen(service, self->socket, 0600, error)))
        return -error->code;
    if (self->ready >= 0) {
        wfs_background_ready(self->ready);
        wfs_log_capture_stderr();
    } else {
        WFS_TRY(wfs_address_reserve(self->socket, error));
        wfs_log("serving at %s", self->socket);
    }
    return run(self, &endings, error);
}

static void end_now(int number)
{
    _exit(0);
}

static int serve(const wfs_settings *settings, const char *socket, int ready)
{
    standalone self = {.ready = ready};
    wfs_error error;
    int result = open_and_run(&self, settings, socket, &error);
    if (result < 0)
        wfs_log("%s", error.message);
    signal(SIGALRM, end_now);
    alarm(GRACE);
    if (self.service.server)
        wfs_listener_unlink(wfs_server_listener(self.service.server));
    wfs_server_close(self.service.server);
    wfs_service_clear(&self.service);
    return result < 0;
}

int wfs_serve(const wfs_settings *settings, const char *socket)
{
    return serve(settings, socket, -1);
}

int wfs_serve_on_demand(const char *socket)
{
    wfs_settings settings;
    wfs_error error;
    int ready = -1;
    int status = 1;
    /* It serves all of the user's processes, whichever GPUs the first of them was given. */
    unsetenv("CUDA_VISIBLE_DEVICES");
    wfs_ulimits_raise();
    wfs_scheduling_reset();
    int result = wfs_settings_init(&settings, &error);
    if (result == 0)
        result = wfs_background_fork(-1, &ready, &status, &error);
    if (result < 0)
        wfs_log("%s", error.message);
    return result == 0 ? serve(&settings, socket, ready) : status;
}
