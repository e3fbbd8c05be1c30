/* Making, leasing and dropping resident copies. Each function takes the table's lock. */
#pragma once

#include "service/resident/resident.h"

typedef struct wfs_attachment {
    wfs_layout *layout; /* emptied if the copy has to be made */
    const char *name;
    uint64_t version;
    wfs_device device;
    int node;
    uid_t uid;
    bool keep;       /* until it is evicted, instead of granting a lease */
    bool as_file;    /* one host copy, whose descriptor ends where the layout does */
    bool is_ahead;   /* set by wfs_residents_load_ahead */
    const char *key; /* for the copy that is published under it, with a lease that is active... */
    pid_t pid;       /* ...for this process */
    uint64_t volume; /* this and the next two are as in a wfs_service_request */
    uint64_t claimant;
    uint64_t description;
    int socket;        /* of the claimant */
    const char *asker; /* for the log, as in "pid 7" */

    wfs_lease_record *lease; /* this and the rest are results */
    bool builds;             /* the published copy is empty, and the caller's to fill */
    uint64_t size;
    uint64_t loaded;
    uint64_t total;
} wfs_attachment;

void wfs_residents_open(wfs_residents *table, wfs_devices *devices);
/* Stops the loads and drops every copy. Nobody is attaching, and no lease is left. */
void wfs_residents_clear(wfs_residents *table);

/* Finds the copy by its content, or makes it. Any other content that had the name loses it, and
 * goes once it has no other name and no holder. If the hook stops the wait, the load goes on.
 * EDEADLK if a claim would wait for its own thread. */
int wfs_residents_attach(wfs_residents *table, wfs_attachment *attachment,
                         const wfs_progress_hook *progress, wfs_error *error);
/* Makes the copy for whoever may attach it, unless the device has any copy of that checkpoint. It
 * takes no other copy's memory. This lasts until the copy is attached or gone. If the hook stops
 * the wait first, or somebody claims a copy that is made from the checkpoint instead, it is
 * dropped. */
int wfs_residents_load_ahead(wfs_residents *table, wfs_attachment *attachment,
                             const wfs_progress_hook *progress, wfs_error *error);
/* Returns the copy's descriptor, which stays the table's; -ENOKEY if LEASE is void. */
int wfs_lease_activate(wfs_residents *table, wfs_lease_record *lease, pid_t pid);
void wfs_lease_end(wfs_residents *table, wfs_lease_record *lease);

typedef struct wfs_eviction {
    const char *name; /* NULL for every copy that nobody holds */
    /* That of the checkpoint, whose copies go whatever their names. Without it, every name below
     * `name` is meant too, and ENOENT says that there is none. */
    const wfs_layout *layout;
    wfs_device device;
    bool spare_kept;
    uint64_t volume;    /* of the name; without one, a mount's confines it to that mount's copies */
    const char *reason; /* for the log */
} wfs_eviction;

int wfs_residents_evict(wfs_residents *table, const wfs_eviction *eviction, uint64_t *freed,
                        wfs_error *error);
/* As wfs_mounts_add. */
int wfs_residents_add_mount(wfs_residents *table, uint64_t volume, int *fd, wfs_error *error);
/* Forgets the names of the mounts that have ended, and drops the copies that this makes obsolete.
 */
void wfs_residents_forget_ended_mounts(wfs_residents *table);
bool wfs_residents_are_none(wfs_residents *table);
bool wfs_residents_are_idle(wfs_residents *table);
/* Drops the copies, and ends the workers, that have been idle for keep=. Drops idle copies sooner
 * on a GPU that is running out of memory. One thread calls it, several times a second. */
void wfs_residents_expire(wfs_residents *table);
