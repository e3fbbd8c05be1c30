/* Resident copies, the leases on them, and the table that lists them.
 *
 * The table keeps each copy's descriptor, so a copy outlives the worker that made it. One lock
 * guards the table and everything in it. It is taken after the server's, and is never held while a
 * back end or a progress hook runs. */
#pragma once

#include <sys/types.h>

#include "backend/devices.h"
#include "service/resident/identity.h"
#include "service/resident/labels.h"
#include "service/resident/mounts.h"

/* Seconds for which an eviction waits for a load to stop. */
#define WFS_MAX_STOPPING 1.0

/* A lease is pending while its client has only a token, and active once it has the descriptor. */
typedef struct wfs_lease_record {
    struct wfs_lease_record *next;
    struct wfs_resident *copy; /* NULL once an eviction has voided it */
    int fd;                    /* borrowed from the copy */
    bool is_active;
    uid_t uid;
    pid_t pid;
} wfs_lease_record;

/* LOADING becomes READY, or ENDED if it fails. An eviction drops what is READY, and turns LOADING
 * into STOPPING, which becomes ENDED when the loader returns. Only LOADING and READY can be found.
 * ENDED has no memory, and is listed only until its waiters have seen its error. A published copy
 * is LOADING while its builder has the one lease on it, and ENDED if that lease ends first. */
typedef enum wfs_resident_state {
    WFS_RESIDENT_LOADING,
    WFS_RESIDENT_READY,
    WFS_RESIDENT_STOPPING,
    WFS_RESIDENT_ENDED,
} wfs_resident_state;

typedef struct wfs_resident {
    struct wfs_resident *next;
    struct wfs_residents *table;
    wfs_resident_state state;
    wfs_identity identity;
    wfs_labels labels;
    wfs_device device;
    wfs_backend *backend;
    uint64_t size; /* of each replica; only numa=mirror makes more than one */
    size_t replicas;
    bool as_file;
    int nodes[WFS_MAX_NODES];
    int fds[WFS_MAX_NODES];

    char *key;            /* of a published copy, whose `fds[0]` is its note; else NULL */
    uint64_t description; /* of the claim that it was built for */
    int *chunks;          /* its memory; all but the last have `chunk_size` */
    size_t chunk_count;
    uint64_t chunk_size;
    uint64_t builder;             /* its claimant */
    int builder_socket;           /* borrowed, for as long as it is being built */
    struct wfs_resident *awaited; /* the copy for which that waits, or NULL */

    wfs_transfer transfer; /* this and `replica` are the loader's */
    size_t replica;
    uint64_t loaded;
    uint64_t total;
    wfs_error error;

    size_t waiters; /* the loader is one */
    wfs_lease_record *leases;
    double idle_since;
    const void *ahead_for; /* the request that has loaded it ahead, until somebody attaches it */

    /* For the log and the status. */
    char *origin; /* its files and who asked for it, in words */
    double began;
    double load_seconds;
} wfs_resident;

typedef struct wfs_residents {
    wfs_devices *devices; /* borrowed */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wfs_resident *copies;
    wfs_known_mount *mounts;
    wfs_counters counters; /* which the table's users add to too, without the lock */

    /* Only wfs_residents_expire uses these. */
    double looked;                           /* at the free memory of the GPUs */
    uint64_t free_when_looked[WFS_MAX_GPUS]; /* 0 where no copy was idle */
} wfs_residents;

/* Of one that was never listed, or has been dropped. */
void wfs_resident_free(wfs_resident *copy);
WFS_DEFINE_AUTOPTR(wfs_resident, wfs_resident_free)

/* The caller of the rest has the lock. This counts for the service, and for each mount in which
 * the copy has a name. */
void wfs_resident_count(const wfs_resident *copy, const wfs_counters *added);
/* Ends the loading or the building, and wakes its waiters. */
void wfs_resident_set_ready(wfs_resident *copy);
/* The same where it has failed, with `error` set. */
void wfs_resident_set_ended(wfs_resident *copy);
/* Takes it off the list, voids its pending leases, and frees it. If it was READY, that is logged as
 * an eviction with the REASON. */
void wfs_resident_drop(wfs_resident *copy, const char *reason);
/* Drops it, or stops its load, for which it lets go of the lock. One whose source stalls until the
 * DEADLINE stays listed and charged until its loader returns. Returns the bytes that are free now.
 */
uint64_t wfs_resident_evict(wfs_resident *copy, const char *reason, double deadline);
/* The last waiter of a copy that has ENDED drops it. */
void wfs_resident_stop_waiting(wfs_resident *copy);
bool wfs_resident_can_be_found(const wfs_resident *copy);
/* Idle, and all its names stand for other content by now. */
bool wfs_resident_is_obsolete(const wfs_resident *copy);

static inline uint64_t wfs_resident_bytes(const wfs_resident *copy)
{
    return copy->size * copy->replicas;
}

static inline const char *wfs_resident_name(const wfs_resident *copy)
{
    return wfs_labels_chief(&copy->labels)->name;
}

static inline bool wfs_resident_is_idle(const wfs_resident *copy)
{
    return !copy->waiters && !copy->leases && !wfs_labels_keep(&copy->labels);
}
