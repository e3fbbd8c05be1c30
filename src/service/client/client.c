#include "service/client/client.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/size.h"
#include "base/text.h"
#include "layout/wire.h"
#include "os/no_fork.h"
#include "os/socket.h"
#include "service/client/start.h"
#include "service/client/volume.h"
#include "service/protocol/address.h"

/* A service may end, for idleness or by force, at any moment of a request. */
#define MAX_ATTEMPTS 4
/* Seconds. A service that works reports many times in each. */
#define MAX_SILENCE 30
/* Seconds between looks for a service that is restarting. */
#define RETURN_PERIOD 0.05

typedef struct call {
    wfs_question question;
    wfs_answer *answer;
    bool starts;
} call;

void wfs_answer_clear(wfs_answer *answer)
{
    wfs_no_fork_close(answer->socket);
    wfs_cleanup_close(&answer->fd);
    answer->socket = answer->fd = -1;
}

int wfs_answer_open(wfs_answer *answer, time_t seconds, wfs_error *error)
{
    wfs_answer_clear(answer);
    answer->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (answer->socket < 0)
        return wfs_fail(error, errno, "%s: cannot reach the service: %m", answer->address);
    wfs_socket_set_timeout(answer->socket, seconds);
    return wfs_no_fork_add(answer->socket) ? 0 : wfs_fail_memory(error);
}

/* Leaves the socket -1 if nobody listens. Another user's service could give any bytes. */
static int try_connect(wfs_answer *answer, wfs_error *error)
{
    WFS_TRY(wfs_answer_open(answer, MAX_SILENCE, error));
    int result = wfs_socket_connect(answer->socket, answer->address);
    if (result == -ENOENT || result == -ECONNREFUSED) {
        wfs_answer_clear(answer);
        return 0;
    }
    if (result == -EACCES || (result == 0 && wfs_socket_peer(answer->socket).uid != geteuid()))
        return wfs_fail(error, EACCES, "%s: the service there is another user's", answer->address);
    if (result < 0)
        return wfs_fail(error, -result, "%s: cannot reach the service: %s", answer->address,
                        strerror(-result));
    return 0;
}

/* Closing would not unlock while a child that another thread is spawning shares the descriptor. */
static void unlock(int *fd)
{
    if (*fd >= 0)
        flock(*fd, LOCK_UN);
    wfs_no_fork_close(*fd);
}

/* Of all who find no service, one at a time looks again, and so only the first starts one. */
static int connect_or_start(const call *c, wfs_error *error)
{
    wfs_answer *answer = c->answer;
    WFS_AUTOFREE char *path = wfs_format("%s.lock", answer->address);
    if (!path)
        return wfs_fail_memory(error);
    __attribute__((cleanup(unlock))) int lock =
        open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock >= 0 && !wfs_no_fork_add(lock))
        return wfs_fail_memory(error);
    for (double deadline = wfs_now() + MAX_SILENCE; lock < 0 || flock(lock, LOCK_EX | LOCK_NB) < 0;
         wfs_sleep(1e-3)) {
        if (errno != EWOULDBLOCK || wfs_now() > deadline)
            return wfs_fail(error, errno, "%s: cannot start a service there: %m", answer->address);
        if (wfs_progress_stops(c->question.progress, 0, 0))
            return wfs_fail_stopped(error);
    }
    WFS_TRY(try_connect(answer, error));
    if (answer->socket >= 0)
        return 0;
    WFS_TRY(wfs_start_service(answer->address, error));
    return try_connect(answer, error);
}

/* A service of our own there would lack the other's limits, and end with our container. */
static int await_return(const call *c, wfs_error *error)
{
    wfs_answer *answer = c->answer;
    for (double deadline = wfs_now() + MAX_SILENCE; answer->socket < 0;) {
        if (wfs_now() > deadline)
            return wfs_fail(error, ECONNREFUSED,
                            "%s: the service that was started there has not come back; start it, "
                            "or remove %s" WFS_RESERVATION_SUFFIX " to have one start on demand",
                            answer->address, answer->address);
        if (wfs_progress_stops(c->question.progress, 0, 0))
            return wfs_fail_stopped(error);
        wfs_sleep(RETURN_PERIOD);
        WFS_TRY(try_connect(answer, error));
    }
    return 0;
}

/* Whether a failure to reach or start a service may be over by the next request. */
static bool is_passing(int result)
{
    return result == -ECANCELED || result == -EMFILE || result == -ENFILE || result == -ENOMEM ||
           result == -EAGAIN;
}

static int find_service(const call *c, wfs_error *error)
{
    int result = try_connect(c->answer, error);
    if (result == 0 && c->answer->socket < 0 && c->starts) {
        if (wfs_socket_setting() && wfs_address_is_reserved(c->answer->address))
            return await_return(c, error);
        result = connect_or_start(c, error);
    }
    c->answer->is_unavailable = result < 0 && !is_passing(result);
    return result;
}

static int fail_gone(const call *c, wfs_error *error)
{
    return wfs_fail(error, EPIPE, "%s: the service ended before it had answered",
                    c->answer->address);
}

static wfs_waiter waiter_of(const call *c)
{
    wfs_answer *answer = c->answer;
    return (wfs_waiter){answer->socket, MAX_SILENCE, c->question.progress, &answer->report,
                        &answer->fd};
}

/* Puts the RESULT of a wait into words. */
static int explain(const call *c, int result, wfs_error *error)
{
    const wfs_answer *answer = c->answer;
    if (result == -ECANCELED)
        return wfs_fail_stopped(error);
    if (result == -EPIPE)
        return fail_gone(c, error);
    if (result == -ETIMEDOUT)
        return wfs_fail(error, ETIMEDOUT, "%s: the service, pid %d, does not answer",
                        answer->address, wfs_socket_peer(answer->socket).pid);
    if (result < 0)
        return wfs_fail(error, -result, "%s: the service's answer cannot be received: %s",
                        answer->address, strerror(-result));
    return 0;
}

static int await_final(const call *c, wfs_error *error)
{
    wfs_waiter waiter = waiter_of(c);
    WFS_TRY(explain(c, wfs_await_final_report(&waiter), error));
    const wfs_error *problem = &c->answer->report.error;
    if (!problem->code)
        return 0;
    return wfs_fail(error, problem->code, "%.*s", (int)sizeof(problem->message), problem->message);
}

static int converse(const call *c, wfs_error *error)
{
    wfs_answer *answer = c->answer;
    struct wfs_lease_reply reply;
    if (wfs_packet_send(answer->socket, c->question.request, sizeof(*c->question.request), -1) < 0)
        return fail_gone(c, error);
    wfs_waiter waiter = waiter_of(c);
    WFS_TRY(explain(c, wfs_await_packet(&waiter, &reply, sizeof(reply)), error));
    answer->is_unavailable = reply.error == EPROTO;
    if (reply.error == EPROTO)
        return wfs_fail(error, EPROTO,
                        "%s: the service, pid %d, is of another release (%.*s); upgrade the one "
                        "with the lower protocol, and end the service if it is that",
                        answer->address, wfs_socket_peer(answer->socket).pid,
                        (int)sizeof(reply.message), reply.message);
    if (reply.error)
        return wfs_fail(error, (int)reply.error, "%s: it refuses this request: %.*s",
                        answer->address, (int)sizeof(reply.message), reply.message);
    if (c->question.request->flags & WFS_ASK_AS_MOUNT &&
        wfs_packet_send(answer->socket, "", 1, c->question.counters_fd) < 0)
        return fail_gone(c, error);
    if (c->question.layout) {
        int result = wfs_layout_send(answer->socket, c->question.layout, error);
        /* A service that hung up has said why, or has ended. */
        if (result < 0 && result != -EPIPE)
            return result;
    }
    return await_final(c, error);
}

static int ask_once(const call *c, wfs_error *error)
{
    WFS_TRY(find_service(c, error));
    if (c->answer->socket >= 0)
        return converse(c, error);
    if (!wfs_asks_for_copy(c->question.request))
        return 0;
    if (c->starts)
        return fail_gone(c, error);
    return wfs_fail(error, ENOENT, "%s: no service listens there", c->answer->address);
}

int wfs_request_set_path(wfs_service_request *request, const char *path, wfs_error *error)
{
    if (snprintf(request->name, sizeof(request->name), "%s", path) >= (int)sizeof(request->name))
        return wfs_fail(error, ENAMETOOLONG, "%s: the path is too long", path);
    wfs_volume volume = wfs_volume_of(path);
    /* A sidecar has not the models, and evicts by the names that `status` shows. */
    if (!(request->flags & WFS_ASK_BY_NAME && volume.is_root))
        request->volume = volume.id;
    return 0;
}

int wfs_service_ask(const wfs_question *question, wfs_answer *answer, wfs_error *error)
{
    question->request->protocol = WFS_PROTOCOL;
    bool is_users = !answer->address[0];
    if (is_users) {
        int result = wfs_service_address(NULL, answer->address, error);
        answer->is_unavailable = result < 0;
        WFS_TRY(result);
    }
    call c = {*question, answer, is_users && wfs_asks_for_copy(question->request)};
    for (int attempt = 1;; attempt++) {
        int result = ask_once(&c, error);
        if ((result != -EPIPE && result != -ENOKEY) || attempt == MAX_ATTEMPTS)
            return result;
    }
}

int wfs_answer_read(const wfs_answer *answer, wfs_text *text, wfs_error *error)
{
    uint64_t size = answer->report.size;
    char *bytes = wfs_text_extend(text, size);
    if (!bytes)
        return wfs_fail_memory(error);
    if (pread(answer->fd, bytes, size, 0) != (ssize_t)size)
        return wfs_fail(error, EPROTO, "%s: the service's status cannot be read", answer->address);
    return 0;
}

int wfs_service_step(wfs_answer *answer, wfs_claim_step step, int fd, wfs_error *error)
{
    call c = {.answer = answer};
    if (wfs_packet_send(answer->socket, &step, sizeof(step), fd) < 0)
        return fail_gone(&c, error);
    return await_final(&c, error);
}
