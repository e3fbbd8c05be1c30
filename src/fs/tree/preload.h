/* -o preload: a tensor's file as a resident host copy, which passthrough can serve. */
#pragma once

#include "fs/tree/node.h"

/* Returns the descriptor of the copy of the request's node, which is made if need be and lasts at
 * least until LEASE is ended; LEASE is set even on some failures. -ENOMEM if there is no room;
 * -ECANCELED if REQUEST is interrupted, though the load goes on. */
int wfs_preload(wfs_request *request, wfs_lease_record **lease);
