/* Plays the input as a script of grants, packets, hang-ups and evictions against a lease socket. */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "base/size.h"
#include "fuzz.h"
#include "os/socket.h"
#include "service/server/server.h"

#define CLIENTS 4
#define MAX_STEPS 64

typedef struct client {
    int socket;
    bool leased;
    bool redeemable; /* `token` was granted, and neither used nor evicted since */
    uint8_t token[WFS_TOKEN_SIZE];
} client;

typedef struct world {
    wfs_devices devices;
    wfs_residents table;
    wfs_server *server;
    char path[256];
    client clients[CLIENTS];
} world;

static bool never(void *context)
{
    return false;
}

static void grant(world *w, client *c, bool as_another_user)
{
    wfs_error error;
    wfs_attachment attachment = {.layout = &(wfs_layout){.length = 100},
                                 .asker = "the fuzzer",
                                 .name = "model",
                                 .version = 1,
                                 .device = {WFS_DEVICE_CPU},
                                 .uid = geteuid() + as_another_user};
    require(wfs_residents_attach(&w->table, &attachment, NULL, &error) == 0 &&
                wfs_server_offer(w->server, attachment.lease, c->token, &error) == 0,
            "an attach gets a token");
    c->redeemable = !as_another_user;
}

static void hang_up(client *c)
{
    wfs_cleanup_close(&c->socket);
    c->socket = -1;
    c->leased = false;
}

/* Sends a packet, with a stray descriptor if asked, and says whether that won a lease. */
static bool wins_lease(world *w, client *c, const void *bytes, size_t length, bool with_fd)
{
    if (c->socket < 0) {
        c->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        require(wfs_socket_connect(c->socket, w->path) == 0, "the socket answers");
    }
    if (!length || wfs_packet_send(c->socket, bytes, length, with_fd ? STDIN_FILENO : -1) < 0 ||
        c->leased)
        return false;
    struct wfs_lease_reply reply;
    WFS_AUTOCLOSE int fd = -1;
    require(wfs_packet_receive(c->socket, &reply, sizeof(reply), &fd) == 0, "there is a reply");
    require((reply.error == 0) == (fd >= 0), "only a success carries a descriptor");
    if (reply.error) {
        require_message(reply.message, sizeof(reply.message));
        hang_up(c);
    }
    return c->leased = !reply.error;
}

static void redeem(world *w, client *c, client *owner, bool with_fd)
{
    bool expected = owner->redeemable && !c->leased;
    require(wins_lease(w, c, owner->token, WFS_TOKEN_SIZE, with_fd) == expected,
            "a token is good once, for its user, until an eviction");
    owner->redeemable &= !expected;
}

static void evict(world *w)
{
    uint64_t freed;
    bool held = false;
    for (size_t i = 0; i < CLIENTS; i++)
        held |= w->clients[i].leased;
    wfs_server_sweep(w->server);
    int result = wfs_residents_evict(
        &w->table, &(wfs_eviction){"model", &(wfs_layout){0}, .reason = "fuzzing"}, &freed, NULL);
    require(result == (held ? -EBUSY : 0), "a copy stays exactly while it is held");
    for (size_t i = 0; i < CLIENTS; i++)
        w->clients[i].redeemable &= held;
}

/* Returns how many bytes after the first the step took. */
static size_t step(world *w, uint8_t code, const uint8_t *rest, size_t left)
{
    client *c = &w->clients[code % CLIENTS];
    client *other = &w->clients[code / 4 % CLIENTS];
    bool variant = code & 16;
    size_t length = left ? wfs_min(rest[0], left - 1) : 0;
    switch (code / 32) {
    case 0:
    case 1:
        grant(w, c, variant);
        return 0;
    case 2:
    case 3:
        redeem(w, c, other, variant);
        return 0;
    case 4:
        hang_up(c);
        return 0;
    case 5:
        evict(w);
        return 0;
    default:
        require(!wins_lease(w, c, rest + 1, length, variant), "no token is guessed");
        return left ? length + 1 : 0;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    wfs_error error;
    world w = {0};
    snprintf(w.path, sizeof(w.path), "%s/socket", scratch_directory());
    for (size_t i = 0; i < CLIENTS; i++)
        w.clients[i].socket = -1;
    require(wfs_devices_open(&w.devices, &(wfs_settings){.host_limit = WFS_MIB}, NULL, &error) == 0,
            "there is a host budget");
    wfs_residents_open(&w.table, &w.devices);
    require((w.server = wfs_server_open(&w.table, w.path, 0600,
                                        (wfs_server_owner){.gives_way = never}, &error)) != NULL,
            "the socket is made");

    for (size_t at = 0, steps = 0; at < size && steps < MAX_STEPS; at++, steps++)
        at += step(&w, data[at], data + at + 1, size - at - 1);

    for (size_t i = 0; i < CLIENTS; i++)
        hang_up(&w.clients[i]);
    wfs_server_close(w.server);
    wfs_residents_clear(&w.table);
    require(w.devices.host_budget->active == 0, "nothing is left behind");
    wfs_devices_clear(&w.devices);
    return 0;
}
