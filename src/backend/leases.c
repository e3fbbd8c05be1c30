#include "backend/leases.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "backend/packet.h"
#include "core/clock.h"
#include "core/team.h"

/* Seconds for which a token, or a connection that has sent none, is kept. */
#define GRACE 5.0
/* Connections that have sent no token; the oldest gives way, so they cannot use up descriptors. */
#define MOST_SILENT 64
#define EVENTS 64
/* In place of a token: asks the daemon to give up the path, which it agrees to with ESHUTDOWN. */
#define SUCCESSION "successor"
#define SUCCESSION_TIMEOUT 2

/* A token (no socket), a silent connection (no hold), or a lease (both). */
typedef struct ticket {
    struct ticket *next; /* newest first */
    int socket;
    int spare; /* of a token: a descriptor that makes room for its connection, if there is none */
    wfs_hold *hold;
    uint8_t token[WFS_TOKEN_SIZE];
    double deadline;
} ticket;

struct wfs_leases {
    wfs_residents *table;
    wfs_leases_owner owner;
    char *path;
    struct stat bound;
    int listener;
    int stop;
    int clients; /* an epoll of the connections */
    pthread_t thread;
    bool running;
    pthread_mutex_t lock; /* guards `tickets`, and is taken before the table's */
    ticket *tickets;
};

WFS_DEFINE_AUTOPTR(wfs_leases, wfs_leases_close)

static void discard(wfs_leases *leases, ticket *t)
{
    ticket **link = &leases->tickets;
    while (*link != t)
        link = &(*link)->next;
    *link = t->next;
    if (t->socket >= 0) {
        /* Closing is not enough while a worker that is being spawned shares the descriptor. */
        epoll_ctl(leases->clients, EPOLL_CTL_DEL, t->socket, NULL);
        close(t->socket);
    }
    wfs_cleanup_close(&t->spare);
    if (t->hold)
        wfs_hold_release(leases->table, t->hold);
    free(t);
}

static ticket *add(wfs_leases *leases, int socket, wfs_hold *hold)
{
    ticket *t = malloc(sizeof(*t));
    if (t) {
        *t = (ticket){leases->tickets, socket, -1, hold, .deadline = wfs_now() + GRACE};
        leases->tickets = t;
    }
    return t;
}

int wfs_leases_offer(wfs_leases *leases, wfs_hold *hold, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error)
{
    WFS_LOCK(&leases->lock);
    WFS_AUTOCLOSE int spare = fcntl(leases->stop, F_DUPFD_CLOEXEC, 0);
    ticket *t = spare >= 0 && getrandom(token, WFS_TOKEN_SIZE, 0) == WFS_TOKEN_SIZE
                    ? add(leases, -1, hold)
                    : NULL;
    if (!t) {
        int result = wfs_fail(error, errno, "the daemon cannot grant a lease: %m");
        wfs_hold_release(leases->table, hold);
        return result;
    }
    t->spare = wfs_steal_fd(&spare);
    memcpy(t->token, token, WFS_TOKEN_SIZE);
    return 0;
}

static bool same_token(const uint8_t *a, const uint8_t *b)
{
    unsigned difference = 0;
    for (size_t i = 0; i < WFS_TOKEN_SIZE; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

/* Moves the token's hold to the connection, and returns the copy's descriptor. */
static int redeem(wfs_leases *leases, ticket *connection, const uint8_t *token)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);
    if (getsockopt(connection->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return -EACCES;
    for (ticket *t = leases->tickets; t; t = t->next) {
        if (t->socket >= 0 || !same_token(t->token, token) || wfs_now() > t->deadline)
            continue;
        if (t->hold->uid != peer.uid)
            return -EACCES;
        connection->hold = WFS_STEAL(t->hold);
        discard(leases, t);
        return wfs_hold_confirm(leases->table, connection->hold, peer.pid);
    }
    return -ENOKEY;
}

/* Returns false if the connection is over. */
static bool converse(wfs_leases *leases, ticket *connection)
{
    uint8_t token[WFS_TOKEN_SIZE];
    ssize_t n = recv(connection->socket, token, sizeof(token), MSG_TRUNC);
    if (n <= 0 || connection->hold)
        return n > 0 || (n < 0 && errno == EAGAIN);
    int fd = n == WFS_TOKEN_SIZE ? redeem(leases, connection, token) : -EINVAL;
    if (n == sizeof(SUCCESSION) && memcmp(token, SUCCESSION, sizeof(SUCCESSION)) == 0 &&
        leases->owner.is_superseded && leases->owner.is_superseded(leases->owner.context))
        fd = -ESHUTDOWN;
    struct wfs_lease_reply reply = {.error = fd < 0 ? (uint32_t)-fd : 0};
    if (fd < 0)
        snprintf(reply.message, sizeof(reply.message), "%s",
                 fd == -EINVAL   ? "a token is one packet of 16 bytes"
                 : fd == -EACCES ? "the token was granted to another user"
                                 : "the token is unknown, used, expired or evicted; attach again");
    return wfs_packet_send(connection->socket, &reply, sizeof(reply), fd < 0 ? -1 : fd) == 0 &&
           fd >= 0;
}

static void drop_overdue(wfs_leases *leases)
{
    size_t silent = 0;
    for (ticket *t = leases->tickets, *next; t; t = next) {
        next = t->next;
        bool is_lease = t->hold && t->socket >= 0;
        silent += !t->hold;
        if (!is_lease && (wfs_now() > t->deadline || (!t->hold && silent > MOST_SILENT)))
            discard(leases, t);
    }
}

void wfs_leases_sweep(wfs_leases *leases)
{
    struct epoll_event events[EVENTS];
    WFS_LOCK(&leases->lock);
    for (bool more = true; more;) {
        int count = epoll_wait(leases->clients, events, EVENTS, 0);
        more = false;
        for (int i = 0; i < count; i++) {
            if (events[i].events & EPOLLHUP || !converse(leases, events[i].data.ptr)) {
                discard(leases, events[i].data.ptr);
                more = count == EVENTS;
            }
        }
    }
    drop_overdue(leases);
}

static bool close_a_spare(wfs_leases *leases)
{
    for (ticket *t = leases->tickets; t; t = t->next)
        if (t->spare >= 0)
            return close(wfs_steal_fd(&t->spare)) == 0;
    return false;
}

static bool accept_one(wfs_leases *leases)
{
    WFS_LOCK(&leases->lock);
    WFS_AUTOCLOSE int socket = -1;
    do
        socket = accept4(leases->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    while (socket < 0 && errno == EMFILE && close_a_spare(leases));
    if (socket < 0)
        return errno != EMFILE && errno != ENFILE && errno != ENOMEM;
    ticket *t = add(leases, socket, NULL);
    if (!t)
        return false;
    struct epoll_event event = {EPOLLIN, {.ptr = t}};
    if (epoll_ctl(leases->clients, EPOLL_CTL_ADD, wfs_steal_fd(&socket), &event) < 0)
        discard(leases, t);
    return true;
}

static void *listen_for_clients(void *argument)
{
    wfs_leases *leases = argument;
    for (bool accepting = true;;) {
        struct pollfd watched[] = {
            {leases->stop, POLLIN}, {leases->clients, POLLIN}, {leases->listener, POLLIN}};
        /* Out of descriptors, the listener stays readable; rest instead of spinning. */
        poll(watched, accepting ? 3 : 2, accepting ? 1000 : 100);
        if (watched[0].revents)
            return NULL;
        accepting = !watched[2].revents || accept_one(leases);
        wfs_leases_sweep(leases);
    }
}

/* Nothing answers on the socket of a daemon that was killed. One that lives on after a lazy unmount
 * answers that it gives way. */
static bool is_abandoned(const char *path)
{
    WFS_AUTOCLOSE int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    wfs_socket_set_timeout(probe, SUCCESSION_TIMEOUT);
    int result = wfs_socket_connect(probe, path);
    struct wfs_lease_reply reply;
    return result == -ECONNREFUSED ||
           (result == 0 && wfs_packet_send(probe, SUCCESSION, sizeof(SUCCESSION), -1) == 0 &&
            wfs_packet_receive(probe, &reply, sizeof(reply), NULL) == 0 &&
            reply.error == ESHUTDOWN);
}

static int bind_over_stale(int listener, const char *path)
{
    int result = wfs_socket_bind(listener, path);
    struct stat status;
    if (result != -EADDRINUSE || lstat(path, &status) < 0 || !S_ISSOCK(status.st_mode) ||
        !is_abandoned(path))
        return result;
    unlink(path);
    return wfs_socket_bind(listener, path);
}

wfs_leases *wfs_leases_open(wfs_residents *table, const char *path, wfs_leases_owner owner,
                            wfs_error *error)
{
    WFS_AUTOPTR(wfs_leases) leases = malloc(sizeof(*leases));
    if (!leases)
        return wfs_fail_memory_null(error);
    *leases = (wfs_leases){
        .table = table,
        .owner = owner,
        .path = strdup(path),
        .listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        .stop = eventfd(0, EFD_CLOEXEC),
        .clients = epoll_create1(EPOLL_CLOEXEC),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (!leases->path || leases->listener < 0 || leases->stop < 0 || leases->clients < 0)
        return wfs_fail_null(error, errno, "cannot make the lease socket: %m");
    int result = bind_over_stale(leases->listener, path);
    /* Anyone may connect: without a token, that gives nothing. */
    if (result == 0 && (lstat(path, &leases->bound) < 0 || chmod(path, 0666) < 0 ||
                        listen(leases->listener, SOMAXCONN) < 0))
        result = -errno;
    if (result < 0)
        return wfs_fail_null(error, -result,
                             "%s: cannot listen there (%s); choose another socket=", path,
                             strerror(-result));
    leases->running = wfs_thread_start(&leases->thread, listen_for_clients, leases, error) == 0;
    return leases->running ? WFS_STEAL(leases) : NULL;
}

void wfs_leases_unlink(const wfs_leases *leases)
{
    struct stat now;
    if (leases->bound.st_ino && lstat(leases->path, &now) == 0 &&
        now.st_ino == leases->bound.st_ino)
        unlink(leases->path);
}

void wfs_leases_close(wfs_leases *leases)
{
    if (!leases)
        return;
    if (leases->running) {
        eventfd_write(leases->stop, 1);
        pthread_join(leases->thread, NULL);
    }
    while (leases->tickets)
        discard(leases, leases->tickets);
    wfs_leases_unlink(leases);
    wfs_cleanup_close(&leases->listener);
    wfs_cleanup_close(&leases->stop);
    wfs_cleanup_close(&leases->clients);
    free(leases->path);
    free(leases);
}
