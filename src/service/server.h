/* The lease socket, which trades a one-use token for a resident copy's descriptor.
 *
 * FUSE cannot pass a descriptor, and a request's pid means nothing across namespaces. A connection
 * does both jobs: it carries the descriptor, and the kernel closes it however the client ends. */
#pragma once

#include "service/table.h"

typedef struct wfs_server wfs_server;

typedef struct wfs_server_owner {
    /* Whether a new daemon that wants the socket's path may have it. NULL for never. */
    bool (*is_superseded)(void *context);
    void *context;
} wfs_server_owner;

/* Listens at PATH on a thread of its own. Borrows TABLE. EADDRINUSE if another daemon answers there
 * and does not give way. */
wfs_server *wfs_server_open(wfs_residents *table, const char *path, wfs_server_owner owner,
                            wfs_error *error);
/* Removes the socket's name, unless another daemon has taken that. */
void wfs_server_unlink(const wfs_server *server);
/* Ends every lease; the clients' mappings stay valid. */
void wfs_server_close(wfs_server *server);

/* Takes over LEASE, even on failure. */
int wfs_server_offer(wfs_server *server, wfs_lease_record *lease, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error);
/* Notices now, rather than in a moment, the clients that have gone. */
void wfs_server_sweep(wfs_server *server);
