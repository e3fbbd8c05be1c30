/* The socket, on which clients get the descriptors of resident copies.
 *
 * A mount's client trades a one-use token here, since FUSE cannot pass a descriptor. Any other
 * sends a whole request. Either way the connection is then the lease: a pid means nothing across
 * namespaces, whereas the kernel closes a connection however the client ends. */
#pragma once

#include "service/protocol/protocol.h"
#include "service/resident/table.h"
#include "service/server/listener.h"

typedef struct wfs_server wfs_server;

/* One request, on a thread of its own: our own user's on the socket, or that of a mount's caller.
 */
typedef struct wfs_exchange {
    wfs_server *server; /* which answers from before its owner has stored it */
    int socket;         /* -1 if the mount itself calls */
    uid_t uid;          /* for whom a lease is */
    wfs_service_request request;
    wfs_report report; /* this and the rest are results */
    wfs_lease_record *lease;
    int fd; /* to be sent and closed, or -1 */
} wfs_exchange;

typedef struct wfs_server_owner {
    void (*answer)(void *context, wfs_exchange *exchange);
    /* Whether a new daemon that wants the socket's path may have it. */
    bool (*gives_way)(void *context);
    void *context;
} wfs_server_owner;

/* Listens at PATH on a thread of its own. Borrows TABLE. */
wfs_server *wfs_server_open(wfs_residents *table, const char *path, mode_t mode,
                            wfs_server_owner owner, wfs_error *error);
const wfs_listener *wfs_server_listener(const wfs_server *server);
/* True if no copy has been resident or wanted for SECONDS; no request is then accepted any more. */
bool wfs_server_retire(wfs_server *server, double seconds);
/* Accepts no more requests, cuts short those that run, and waits for them. */
void wfs_server_stop(wfs_server *server);
/* Ends every lease; the clients' mappings stay valid. */
void wfs_server_close(wfs_server *server);

/* Takes over LEASE, even on failure. */
int wfs_server_offer(wfs_server *server, wfs_lease_record *lease, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error);

/* What a mount has left for a claim. It lasts as long as a token does. */
typedef struct wfs_ticket {
    wfs_service_request request; /* for its name, volume and version */
    wfs_layout layout;
} wfs_ticket;

void wfs_ticket_free(wfs_ticket *ticket);
WFS_DEFINE_AUTOPTR(wfs_ticket, wfs_ticket_free)

/* Takes over TICKET, even on failure. */
int wfs_server_deposit(wfs_server *server, wfs_ticket *ticket, uint8_t token[WFS_TOKEN_SIZE],
                       wfs_error *error);
/* Hands the ticket over to the caller. NULL if TOKEN stands for none. */
wfs_ticket *wfs_server_withdraw(wfs_server *server, const uint8_t token[WFS_TOKEN_SIZE]);

/* Notices now, rather than in a moment, the clients that have gone. */
void wfs_server_sweep(wfs_server *server);
