/* Making, leasing and dropping resident copies. Each function takes the table's lock. */
#pragma once

#include "service/resident.h"

typedef struct wfs_attachment {
    const char *name;
    uint64_t version;
    wfs_device device;
    int node;
    uid_t uid;
    bool keep; /* until it is evicted, instead of granting a lease */
    /* Called, without the lock, only if the copy has to be made. */
    int (*build)(const void *context, wfs_layout *layout, wfs_error *error);
    const void *context;
    bool as_file; /* one host copy, whose descriptor ends where the layout does */

    wfs_lease_record *lease; /* this and the rest are results */
    uint64_t size;
    uint64_t loaded;
    uint64_t total;
} wfs_attachment;

void wfs_residents_open(wfs_residents *table, wfs_devices *devices);
/* Stops the loads and drops every copy. Nobody is attaching, and no lease is left. */
void wfs_residents_clear(wfs_residents *table);

/* If the progress hook stops the wait, the load goes on. */
int wfs_residents_attach(wfs_residents *table, wfs_attachment *attachment,
                         const wfs_progress_hook *progress, wfs_error *error);
/* Returns the copy's descriptor, which stays the table's; -ENOKEY if LEASE is void. */
int wfs_lease_activate(wfs_residents *table, wfs_lease_record *lease, pid_t pid);
void wfs_lease_end(wfs_residents *table, wfs_lease_record *lease);

/* Drops every version of NAME, or with NULL every copy that nobody holds. */
int wfs_residents_evict(wfs_residents *table, const char *name, const wfs_device *device,
                        bool spare_kept, uint64_t *freed, wfs_error *error);
/* Drops the copies, and ends the workers, that have been idle for keep=. */
void wfs_residents_expire(wfs_residents *table);
