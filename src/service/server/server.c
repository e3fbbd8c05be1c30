#include "service/server/server.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/log.h"
#include "os/socket.h"
#include "os/threads.h"

/* Seconds for which a token, or a connection that has sent none, is kept. */
#define GRACE 5.0
/* Connections that have sent no token; the oldest gives way, so they cannot use up descriptors. */
#define MAX_SILENT 64
#define EVENTS 64
/* Seconds between the packets of a request, whose sender may be opening files on a slow disk. */
#define REQUEST_TIMEOUT 60

/* A token for a lease or a ticket (no socket), a connection that is silent or busy (no lease), or
 * an active lease. */
typedef struct entry {
    struct entry *next; /* newest first */
    int socket;
    int spare; /* of a token: a descriptor that makes room for its connection, if there is none */
    wfs_lease_record *lease;
    wfs_ticket *ticket;
    uint8_t token[WFS_TOKEN_SIZE];
    double deadline;
    bool is_busy; /* a thread answers its request, and the epoll does not watch it meanwhile */
} entry;

typedef struct job {
    entry *connection;
    wfs_exchange exchange;
} job;

struct wfs_server {
    wfs_residents *table;
    wfs_server_owner owner;
    wfs_listener listener;
    int stop;
    int clients; /* an epoll of the connections */
    pthread_t thread;
    bool running;
    pthread_mutex_t lock; /* guards the rest, and is taken before the table's */
    pthread_cond_t answered;
    size_t jobs;
    double used; /* when there last was a copy, or a request for one */
    bool is_ending;
    entry *entries;
};

WFS_DEFINE_AUTOPTR(wfs_server, wfs_server_close)

void wfs_ticket_free(wfs_ticket *ticket)
{
    if (ticket)
        wfs_layout_clear(&ticket->layout);
    free(ticket);
}

static void discard(wfs_server *server, entry *e)
{
    entry **link = &server->entries;
    /* NOLINTBEGIN(clang-analyzer-core.NullDereference): every entry is listed. */
    while (*link != e)
        link = &(*link)->next;
    *link = e->next;
    /* NOLINTEND(clang-analyzer-core.NullDereference) */
    if (e->socket >= 0) {
        /* Closing is not enough while a worker that is being spawned shares the descriptor. */
        epoll_ctl(server->clients, EPOLL_CTL_DEL, e->socket, NULL);
        close(e->socket);
    }
    wfs_cleanup_close(&e->spare);
    if (e->lease)
        wfs_lease_end(server->table, e->lease);
    wfs_ticket_free(e->ticket);
    free(e);
}

static entry *add(wfs_server *server, int socket)
{
    entry *e = malloc(sizeof(*e));
    if (e) {
        *e = (entry){server->entries, socket, -1, .deadline = wfs_now() + GRACE};
        server->entries = e;
    }
    return e;
}

/* NULL, with errno set, if it fails. */
static entry *add_token(wfs_server *server, uint8_t token[WFS_TOKEN_SIZE])
{
    WFS_AUTOCLOSE int spare = fcntl(server->stop, F_DUPFD_CLOEXEC, 0);
    if (spare < 0 || getrandom(token, WFS_TOKEN_SIZE, 0) != WFS_TOKEN_SIZE)
        return NULL;
    entry *e = add(server, -1);
    if (e) {
        e->spare = wfs_steal_fd(&spare);
        memcpy(e->token, token, WFS_TOKEN_SIZE);
    }
    return e;
}

int wfs_server_offer(wfs_server *server, wfs_lease_record *lease, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error)
{
    WFS_LOCK(&server->lock);
    entry *e = add_token(server, token);
    if (!e) {
        int result = wfs_fail(error, errno, "the daemon cannot grant a lease: %m");
        wfs_lease_end(server->table, lease);
        return result;
    }
    e->lease = lease;
    return 0;
}

int wfs_server_deposit(wfs_server *server, wfs_ticket *ticket, uint8_t token[WFS_TOKEN_SIZE],
                       wfs_error *error)
{
    WFS_AUTOPTR(wfs_ticket) own = ticket;
    WFS_LOCK(&server->lock);
    entry *e = add_token(server, token);
    if (!e)
        return wfs_fail(error, errno, "the daemon cannot take a claim: %m");
    e->ticket = WFS_STEAL(own);
    return 0;
}

static bool same_token(const uint8_t *a, const uint8_t *b)
{
    unsigned difference = 0;
    for (size_t i = 0; i < WFS_TOKEN_SIZE; i++)
        difference |= a[i] ^ b[i];
    return difference == 0;
}

static entry *find_token(const wfs_server *server, const uint8_t *token)
{
    for (entry *e = server->entries; e; e = e->next)
        if (e->socket < 0 && same_token(e->token, token) && wfs_now() <= e->deadline)
            return e;
    return NULL;
}

wfs_ticket *wfs_server_withdraw(wfs_server *server, const uint8_t token[WFS_TOKEN_SIZE])
{
    WFS_LOCK(&server->lock);
    entry *e = find_token(server, token);
    if (!e || !e->ticket)
        return NULL;
    wfs_ticket *ticket = WFS_STEAL(e->ticket);
    discard(server, e);
    return ticket;
}

/* Moves the token's lease to the connection, and returns the copy's descriptor. */
static int redeem(wfs_server *server, entry *connection, const uint8_t *token)
{
    struct ucred peer = wfs_socket_peer(connection->socket);
    entry *e = find_token(server, token);
    if (!e || !e->lease)
        return -ENOKEY;
    if (e->lease->uid != peer.uid)
        return -EACCES;
    connection->lease = WFS_STEAL(e->lease);
    discard(server, e);
    return wfs_lease_activate(server->table, connection->lease, peer.pid);
}

static bool watch(wfs_server *server, entry *connection)
{
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    return fcntl(connection->socket, F_SETFL, O_NONBLOCK) == 0 &&
           epoll_ctl(server->clients, EPOLL_CTL_ADD, connection->socket, &event) == 0;
}

/* The lease is watched before the client hears of it, so a sweep never misses its end. */
static void finish(entry *connection, wfs_exchange *exchange)
{
    wfs_server *server = exchange->server;
    WFS_AUTOCLOSE int own = exchange->fd;
    wfs_report *report = &exchange->report;
    WFS_LOCK(&server->lock);
    connection->lease = exchange->lease;
    connection->is_busy = false;
    bool stays = watch(server, connection) && connection->lease;
    int fd = stays ? wfs_lease_activate(server->table, connection->lease,
                                        wfs_socket_peer(connection->socket).pid)
                   : own;
    if (connection->lease && fd < 0)
        wfs_error_set(&report->error, ENOKEY, "the copy was evicted before it was handed out");
    report->is_final = true;
    if (wfs_packet_send(connection->socket, report, sizeof(*report), fd) < 0 || !stays || fd < 0)
        discard(server, connection);
    server->jobs--;
    if (wfs_asks_for_copy(&exchange->request))
        server->used = wfs_now();
    pthread_cond_broadcast(&server->answered);
}

static void *answer(void *argument)
{
    WFS_AUTOFREE job *j = argument;
    int socket = j->exchange.socket;
    wfs_server *server = j->exchange.server;
    wfs_server_sweep(server);
    fcntl(socket, F_SETFL, 0);
    wfs_socket_set_timeout(socket, REQUEST_TIMEOUT);
    if (wfs_packet_send(socket, &(struct wfs_lease_reply){0}, sizeof(struct wfs_lease_reply), -1) ==
        0)
        server->owner.answer(server->owner.context, &j->exchange);
    finish(j->connection, &j->exchange);
    return NULL;
}

static int begin(wfs_server *server, entry *connection, const wfs_service_request *request,
                 wfs_error *error)
{
    if (wfs_socket_peer(connection->socket).uid != geteuid())
        return wfs_fail(error, EACCES, "this service is for the user with uid %u alone", geteuid());
    if (request->protocol != WFS_PROTOCOL)
        return wfs_fail(error, EPROTO,
                        "weightfs " WFS_VERSION " speaks protocol %d, not %u, so %s is the older",
                        WFS_PROTOCOL, request->protocol,
                        request->protocol < WFS_PROTOCOL ? "the client" : "the service");
    if (server->is_ending)
        return wfs_fail(error, EPIPE, "the service is ending");
    job *j = malloc(sizeof(*j));
    if (!j)
        return wfs_fail_memory(error);
    *j = (job){connection, {server, connection->socket, geteuid(), *request, .fd = -1}};
    int result = wfs_thread_start(NULL, answer, j, error);
    if (result < 0) {
        free(j);
        return result;
    }
    epoll_ctl(server->clients, EPOLL_CTL_DEL, connection->socket, NULL);
    connection->is_busy = true;
    server->jobs++;
    return 0;
}

/* Returns the descriptor that a token is good for, or anything once a request has begun. */
static int take_packet(wfs_server *server, entry *connection, const void *packet, size_t size,
                       wfs_error *error)
{
    if (size == sizeof(wfs_service_request))
        return begin(server, connection, packet, error);
    if (size == sizeof(WFS_SUCCESSION) && memcmp(packet, WFS_SUCCESSION, size) == 0 &&
        server->owner.gives_way(server->owner.context))
        return wfs_fail(error, ESHUTDOWN, "the path is yours");
    if (size != WFS_TOKEN_SIZE)
        return wfs_fail(error, EINVAL, "a token is one packet of 16 bytes");
    int fd = redeem(server, connection, packet);
    if (fd == -EACCES)
        return wfs_fail(error, EACCES, "the token was granted to another user");
    if (fd < 0)
        return wfs_fail(error, -fd, "the token is unknown, used, expired or evicted; attach again");
    return fd;
}

/* Returns false if the connection is over. */
static bool converse(wfs_server *server, entry *connection)
{
    wfs_service_request packet;
    wfs_error error;
    ssize_t n = recv(connection->socket, &packet, sizeof(packet), MSG_TRUNC);
    if (n <= 0 || connection->lease)
        return n > 0 || (n < 0 && errno == EAGAIN);
    int fd = take_packet(server, connection, &packet, (size_t)n, &error);
    if (connection->is_busy)
        return true;
    /* One service taking over from another is no failure. */
    if (fd < 0 && fd != -EPIPE && (size_t)n != sizeof(WFS_SUCCESSION))
        wfs_log_failure("refused pid %d: %s", wfs_socket_peer(connection->socket).pid,
                        error.message);
    struct wfs_lease_reply reply = {.error = fd < 0 ? (uint32_t)-fd : 0};
    if (fd < 0)
        memcpy(reply.message, error.message, strnlen(error.message, sizeof(reply.message) - 1));
    return wfs_packet_send(connection->socket, &reply, sizeof(reply), fd < 0 ? -1 : fd) == 0 &&
           fd >= 0;
}

static void drop_overdue(wfs_server *server)
{
    size_t silent = 0;
    for (entry *e = server->entries, *next; e; e = next) {
        next = e->next;
        if (e->is_busy || (e->lease && e->socket >= 0))
            continue;
        bool is_silent = e->socket >= 0;
        silent += is_silent;
        if (wfs_now() > e->deadline || (is_silent && silent > MAX_SILENT))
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
        socket = accept4(server->listener.fd, NULL, NULL, SOCK_CLOEXEC);
    while (socket < 0 && errno == EMFILE && close_a_spare(server));
    if (socket < 0)
        return errno != EMFILE && errno != ENFILE && errno != ENOMEM;
    entry *e = add(server, socket);
    if (!e)
        return false;
    wfs_steal_fd(&socket);
    if (!watch(server, e))
        discard(server, e);
    return true;
}

static void *listen_for_clients(void *argument)
{
    wfs_server *server = argument;
    for (bool accepting = true;;) {
        struct pollfd watched[] = {
            {server->stop, POLLIN}, {server->clients, POLLIN}, {server->listener.fd, POLLIN}};
        /* Out of descriptors, the listener stays readable; rest instead of spinning. */
        poll(watched, accepting ? 3 : 2, accepting ? 1000 : 100);
        if (watched[0].revents)
            return NULL;
        accepting = !watched[2].revents || accept_one(server);
        wfs_server_sweep(server);
    }
}

wfs_server *wfs_server_open(wfs_residents *table, const char *path, mode_t mode,
                            wfs_server_owner owner, wfs_error *error)
{
    WFS_AUTOPTR(wfs_server) server = malloc(sizeof(*server));
    if (!server)
        return wfs_fail_memory_null(error);
    *server = (wfs_server){
        .table = table,
        .owner = owner,
        .listener.fd = -1,
        .stop = eventfd(0, EFD_CLOEXEC),
        .clients = epoll_create1(EPOLL_CLOEXEC),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .answered = PTHREAD_COND_INITIALIZER,
        .used = wfs_now(),
    };
    if (server->stop < 0 || server->clients < 0)
        return wfs_fail_null(error, errno, "cannot make the lease socket: %m");
    if (wfs_listener_open(&server->listener, path, mode, error) < 0)
        return NULL;
    server->running = wfs_thread_start(&server->thread, listen_for_clients, server, error) == 0;
    return server->running ? WFS_STEAL(server) : NULL;
}

const wfs_listener *wfs_server_listener(const wfs_server *server)
{
    return &server->listener;
}

bool wfs_server_retire(wfs_server *server, double seconds)
{
    WFS_LOCK(&server->lock);
    if (!wfs_residents_are_none(server->table))
        server->used = wfs_now();
    else if (!server->jobs && wfs_now() - server->used > seconds)
        server->is_ending = true;
    return server->is_ending;
}

void wfs_server_stop(wfs_server *server)
{
    WFS_LOCK(&server->lock);
    server->is_ending = true;
    for (const entry *e = server->entries; e; e = e->next)
        if (e->is_busy)
            shutdown(e->socket, SHUT_RDWR);
    while (server->jobs)
        pthread_cond_wait(&server->answered, &server->lock);
}

void wfs_server_close(wfs_server *server)
{
    if (!server)
        return;
    wfs_server_stop(server);
    if (server->running) {
        eventfd_write(server->stop, 1);
        pthread_join(server->thread, NULL);
    }
    while (server->entries)
        discard(server, server->entries);
    wfs_listener_clear(&server->listener);
    wfs_cleanup_close(&server->stop);
    wfs_cleanup_close(&server->clients);
    free(server);
}
