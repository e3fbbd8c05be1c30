/* The lease socket, which trades a one-use token for a resident copy's descriptor.
 *
 * FUSE cannot pass a descriptor, and a request's pid means nothing across namespaces. A connection
 * does both jobs: it carries the descriptor, and the kernel closes it however the client ends. */
#pragma once

#include "backend/resident.h"

typedef struct wfs_leases wfs_leases;

/* Listens at PATH on a thread of its own. Borrows TABLE. EADDRINUSE if another daemon answers
 * there. */
wfs_leases *wfs_leases_open(wfs_residents *table, const char *path, wfs_error *error);
/* Ends every lease; the clients' mappings stay valid. */
void wfs_leases_close(wfs_leases *leases);

/* Takes over HOLD, even on failure. */
int wfs_leases_offer(wfs_leases *leases, wfs_hold *hold, uint8_t token[WFS_TOKEN_SIZE],
                     wfs_error *error);
/* Notices now, rather than in a moment, the clients that have gone. */
void wfs_leases_sweep(wfs_leases *leases);
