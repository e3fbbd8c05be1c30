/* The table of resident copies: who holds each, and which gives way when room is needed.
 *
 * The table keeps each copy's descriptor, so a copy outlives the worker that made it. One lock
 * guards the table and everything in it; take it to read `copies`. */
#pragma once

#include <sys/types.h>

#include "backend/devices.h"

/* A client's claim on a copy: provisional while it only has a token, firm once it has a lease. */
typedef struct wfs_hold {
    struct wfs_hold *next;
    struct wfs_copy *copy; /* NULL once an eviction has voided it */
    int fd;                /* borrowed from the copy */
    bool firm;
    uid_t uid;
    pid_t pid;
} wfs_hold;

typedef struct wfs_copy {
    struct wfs_copy *next;
    struct wfs_residents *table;
    char *name;
    uint64_t version;
    wfs_device device;
    wfs_backend *backend;
    uint64_t size; /* of each replica; only numa=mirror makes more than one */
    size_t replicas;
    bool as_file;
    int nodes[WFS_MAX_NODES];
    int fds[WFS_MAX_NODES];

    wfs_transfer transfer; /* the loader's */
    bool loading;
    bool cancelled;
    uint64_t loaded;
    uint64_t total;
    size_t replica;  /* being loaded */
    wfs_error error; /* a copy that failed is listed only until its waiters have seen this */

    size_t waiters;
    wfs_hold *holds;
    bool kept;
    double idle_since;
} wfs_copy;

typedef struct wfs_residents {
    wfs_devices *devices; /* borrowed */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wfs_copy *copies;
    uint64_t loads;
    uint64_t evictions;
} wfs_residents;

typedef struct wfs_attachment {
    const char *name;
    uint64_t version;
    wfs_device device;
    int node;
    uid_t uid;
    bool keep; /* until it is evicted, instead of granting a hold */
    /* Called, without the lock, only if the copy has to be made. */
    int (*build)(const void *context, wfs_layout *layout, wfs_error *error);
    const void *context;
    bool as_file; /* one host copy, whose descriptor ends where the layout does */

    wfs_hold *hold; /* this and the rest are results */
    uint64_t size;
    uint64_t loaded;
    uint64_t total;
} wfs_attachment;

void wfs_residents_open(wfs_residents *table, wfs_devices *devices);
/* Stops the loads and drops every copy. Nobody is attaching, and no hold is left. */
void wfs_residents_clear(wfs_residents *table);

/* If the watch stops the wait, the load goes on. */
int wfs_residents_attach(wfs_residents *table, wfs_attachment *attachment, const wfs_watch *watch,
                         wfs_error *error);
/* Makes HOLD firm and returns its descriptor, which stays the table's; -ENOKEY if it is void. */
int wfs_hold_confirm(wfs_residents *table, wfs_hold *hold, pid_t pid);
void wfs_hold_release(wfs_residents *table, wfs_hold *hold);

/* Drops every version of NAME, or with NULL every copy that nobody holds. */
int wfs_residents_evict(wfs_residents *table, const char *name, const wfs_device *device,
                        bool spare_kept, uint64_t *freed, wfs_error *error);
/* Drops the copies, and ends the workers, that have been idle for keep=. */
void wfs_residents_expire(wfs_residents *table);

/* With the lock held. */
uint64_t wfs_copy_bytes(const wfs_copy *copy);
bool wfs_copy_is_idle(const wfs_copy *copy);
void wfs_copy_drop(wfs_copy *copy);
/* A copy's use of its device, given what the back end says of that. */
struct wfs_ioc_memory wfs_residents_memory(const wfs_residents *table, const wfs_device *device,
                                           const wfs_memory *memory);
