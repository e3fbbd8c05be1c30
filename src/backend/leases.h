/* The lease socket, which trades a one-use token for a resident copy's descriptor.
 *
 * FUSE cannot pass a descriptor, and a request's pid means nothing across namespaces. A connection
 * does both jobs: it carries the descriptor, and the kernel closes it however the client ends. */
#pragma once

#include "backend/resident.h"

typedef struct wfs_leases wfs_leases;

typedef struct wfs_leases_owner {
    /* Whether a new daemon that wants the socket's path may have it. NULL for never. */
    bool (*is_superseded)(void *context);
    void *context;
} wfs_leases_owner;

/* Listens at PATH on a thread of its own. Borrows TABLE. EADDRINUSE if another daemon answers there
 * and does not give way. */
wfs_leases *wfs_leases_open(wfs_residents *table, const char *path, wfs_leases_owner owner,
                            wfs_error *error);
/* Removes the socket's name, unless another daemon has taken that. */
void wfs_leases_unlink(const wfs_leases *leases);
/* Ends every lease; the clients' mappings stay valid. */
void wfs_leases_close(wfs_leases *leases);

/* Takes over HOLD, even on failure. */
int wfs_leases_offer(wfs_leases *leases, wfs_hold *hold, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error);
/* Notices now, rather than in a moment, the clients that have gone. */
void wfs_leases_sweep(wfs_leases *leases);
