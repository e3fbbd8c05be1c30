#include "service/server.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "os/socket.h"
#include "os/threads.h"

/* Seconds for which a token, or a connection that has sent none, is kept. */
#define GRACE 5.0
/* Connections that have sent no token; the oldest gives way, so they cannot use up descriptors. */
#define MAX_SILENT 64
#define EVENTS 64
/* In place of a token: asks the daemon to give up the path, which it agrees to with ESHUTDOWN. */
#define SUCCESSION "successor"
#define SUCCESSION_TIMEOUT 2

/* A token (no socket), a silent connection (no lease), or an active lease (both). */
typedef struct entry {
    struct entry *next; /* newest first */
    int socket;
    int spare; /* of a token: a descriptor that makes room for its connection, if there is none */
    wfs_lease_record *lease;
    uint8_t token[WFS_TOKEN_SIZE];
    double deadline;
} entry;

struct wfs_server {
    wfs_residents *table;
    wfs_server_owner owner;
    char *path;
    struct stat bound;
    int listener;
    int stop;
    int clients; /* an epoll of the connections */
    pthread_t thread;
    bool running;
    pthread_mutex_t lock; /* guards `entries`, and is taken before the table's */
    entry *entries;
};

WFS_DEFINE_AUTOPTR(wfs_server, wfs_server_close)

static void discard(wfs_server *server, entry *e)
{
    entry **link = &server->entries;
    while (*link != e)
        link = &(*link)->next;
    *link = e->next;
    if (e->socket >= 0) {
        /* Closing is not enough while a worker that is being spawned shares the descriptor. */
        epoll_ctl(server->clients, EPOLL_CTL_DEL, e->socket, NULL);
        close(e->socket);
    }
    wfs_cleanup_close(&e->spare);
    if (e->lease)
        wfs_lease_end(server->table, e->lease);
    free(e);
}

static entry *add(wfs_server *server, int socket, wfs_lease_record *lease)
{
    entry *e = malloc(sizeof(*e));
    if (e) {
        *e = (entry){server->entries, socket, -1, lease, .deadline = wfs_now() + GRACE};
        server->entries = e;
    }
    return e;
}

int wfs_server_offer(wfs_server *server, wfs_lease_record *lease, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error)
{
    WFS_LOCK(&server->lock);
    WFS_AUTOCLOSE int spare = fcntl(server->stop, F_DUPFD_CLOEXEC, 0);
    entry *e = spare >= 0 && getrandom(token, WFS_TOKEN_SIZE, 0) == WFS_TOKEN_SIZE
                   ? add(server, -1, lease)
                   : NULL;
    if (!e) {
        int result = wfs_fail(error, errno, "the daemon cannot grant a lease: %m");
        wfs_lease_end(server->table, lease);
        return result;
    }
    e->spare = wfs_steal_fd(&spare);
    memcpy(e->token, token, WFS_TOKEN_SIZE);
    return 0;
}

static bool same_token(const uint8_t *a, const uint8_t *b)
{
    unsigned difference = 0;
    for (size_t i = 0; i < WFS_TOKEN_SIZE; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

/* Moves the token's lease to the connection, and returns the copy's descriptor. */
static int redeem(wfs_server *server, entry *connection, const uint8_t *token)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);
    if (getsockopt(connection->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return -EACCES;
    for (entry *e = server->entries; e; e = e->next) {
        if (e->socket >= 0 || !same_token(e->token, token) || wfs_now() > e->deadline)
            continue;
        if (e->lease->uid != peer.uid)
            return -EACCES;
        connection->lease = WFS_STEAL(e->lease);
        discard(server, e);
        return wfs_lease_activate(server->table, connection->lease, peer.pid);
    }
    return -ENOKEY;
}

/* Returns false if the connection is over. */
static bool converse(wfs_server *server, entry *connection)
{
    uint8_t token[WFS_TOKEN_SIZE];
    ssize_t n = recv(connection->socket, token, sizeof(token), MSG_TRUNC);
    if (n <= 0 || connection->lease)
        return n > 0 || (n < 0 && errno == EAGAIN);
    int fd = n == WFS_TOKEN_SIZE ? redeem(server, connection, token) : -EINVAL;
    if (n == sizeof(SUCCESSION) && memcmp(token, SUCCESSION, sizeof(SUCCESSION)) == 0 &&
        server->owner.is_superseded && server->owner.is_superseded(server->owner.context))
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

static void drop_overdue(wfs_server *server)
{
    size_t silent = 0;
    for (entry *e = server->entries, *next; e; e = next) {
        next = e->next;
        bool is_lease = e->lease && e->socket >= 0;
        silent += !e->lease;
        if (!is_lease && (wfs_now() > e->deadline || (!e->lease && silent > MAX_SILENT)))
            discard(server, e);
    }
}

void wfs_server_sweep(wfs_server *server)
{
    struct epoll_event events[EVENTS];
    WFS_LOCK(&server->lock);
    for (bool more = true; more;) {
        int count = epoll_wait(server->clients, events, EVENTS, 0);
        more = false;
        for (int i = 0; i < count; i++) {
            if (events[i].events & EPOLLHUP || !converse(server, events[i].data.ptr)) {
                discard(server, events[i].data.ptr);
                more = count == EVENTS;
            }
        }
    }
    drop_overdue(server);
}

static bool close_a_spare(wfs_server *server)
{
    for (entry *e = server->entries; e; e = e->next)
        if (e->spare >= 0)
            return close(wfs_steal_fd(&e->spare)) == 0;
    return false;
}

static bool accept_one(wfs_server *server)
{
    WFS_LOCK(&server->lock);
    WFS_AUTOCLOSE int socket = -1;
    do
        socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    while (socket < 0 && errno == EMFILE && close_a_spare(server));
    if (socket < 0)
        return errno != EMFILE && errno != ENFILE && errno != ENOMEM;
    entry *e = add(server, socket, NULL);
    if (!e)
        return false;
    struct epoll_event event = {EPOLLIN, {.ptr = e}};
    if (epoll_ctl(server->clients, EPOLL_CTL_ADD, wfs_steal_fd(&socket), &event) < 0)
        discard(server, e);
    return true;
}

static void *listen_for_clients(void *argument)
{
    wfs_server *server = argument;
    for (bool accepting = true;;) {
        struct pollfd watched[] = {
            {server->stop, POLLIN}, {server->clients, POLLIN}, {server->listener, POLLIN}};
        /* Out of descriptors, the listener stays readable; rest instead of spinning. */
        poll(watched, accepting ? 3 : 2, accepting ? 1000 : 100);
        if (watched[0].revents)
            return NULL;
        accepting = !watched[2].revents || accept_one(server);
        wfs_server_sweep(server);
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

wfs_server *wfs_server_open(wfs_residents *table, const char *path, wfs_server_owner owner,
                            wfs_error *error)
{
    WFS_AUTOPTR(wfs_server) server = malloc(sizeof(*server));
    if (!server)
        return wfs_fail_memory_null(error);
    *server = (wfs_server){
        .table = table,
        .owner = owner,
        .path = strdup(path),
        .listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        .stop = eventfd(0, EFD_CLOEXEC),
        .clients = epoll_create1(EPOLL_CLOEXEC),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (!server->path || server->listener < 0 || server->stop < 0 || server->clients < 0)
        return wfs_fail_null(error, errno, "cannot make the lease socket: %m");
    int result = bind_over_stale(server->listener, path);
    /* Anyone may connect: without a token, that gives nothing. */
    if (result == 0 && (lstat(path, &server->bound) < 0 || chmod(path, 0666) < 0 ||
                        listen(server->listener, SOMAXCONN) < 0))
        result = -errno;
    if (result < 0)
        return wfs_fail_null(error, -result,
                             "%s: cannot listen there (%s); choose another socket=", path,
                             strerror(-result));
    server->running = wfs_thread_start(&server->thread, listen_for_clients, server, error) == 0;
    return server->running ? WFS_STEAL(server) : NULL;
}

void wfs_server_unlink(const wfs_server *server)
{
    struct stat now;
    if (server->bound.st_ino && lstat(server->path, &now) == 0 &&
        now.st_ino == server->bound.st_ino)
        unlink(server->path);
}

void wfs_server_close(wfs_server *server)
{
    if (!server)
        return;
    if (server->running) {
        eventfd_write(server->stop, 1);
        pthread_join(server->thread, NULL);
    }
    while (server->entries)
        discard(server, server->entries);
    wfs_server_unlink(server);
    wfs_cleanup_close(&server->listener);
    wfs_cleanup_close(&server->stop);
    wfs_cleanup_close(&server->clients);
    free(server->path);
    free(server);
}
