/* Everything that one mount has. Its parts reach one another through this, and mount.h opens and
 * ends it. What has no lock beside it is fixed before the first request, or has a lock of its own.
 */
#pragma once

#include <limits.h>

#include "base/set.h"
#include "discover/listing.h"
#include "fs/kernel/buffer.h"
#include "fs/kernel/fetchers.h"
#include "fs/kernel/passthrough.h"
#include "fs/kernel/request.h"
#include "fs/options.h"
#include "fs/tree/top.h"
#include "service/server/service.h"

/* The checkpoints in which a large tensor was last opened, for tree/ahead.h. Zero, with the lock
 * initialised, is none. */
typedef struct wfs_walks {
    pthread_mutex_t lock;
    struct wfs_walk {
        uint64_t key;
        uint32_t tensor;
        uint32_t prepared; /* one more than the tensor whose start has been fetched */
        bool is_finished;  /* `tensor` was read to its end */
    } each[8];
    size_t count;
} wfs_walks;

typedef struct wfs_mount {
    const wfs_options *options; /* borrowed */
    char source[PATH_MAX];      /* for messages: as given, or for a URL its path in the store */
    char directory[PATH_MAX];   /* the real path of `top` at the time of mounting */
    char file[NAME_MAX + 1];    /* its name there, if SOURCE is a file */
    char mountpoint[PATH_MAX];
    char socket[sizeof(((struct wfs_ioc_attach *)0)->socket)];
    bool has_own_socket_name; /* rather than one that the user gave */
    atomic_bool is_greeting;  /* the next reply is the one to INIT */
    wfs_top top;
    uid_t uid;
    gid_t gid;
    struct stat covered;  /* the mountpoint, before we were mounted on it */
    _Atomic dev_t device; /* ours, once mounted */
    wfs_passthrough passthrough;
    wfs_buffer_pool buffers;
    wfs_fetchers fetchers;
    wfs_walks walks;

    wfs_set parsed;
    wfs_set folders;
    wfs_set nodes;
    wfs_set handles;
    wfs_set documents;
    atomic_size_t parsed_weight; /* of all manifests */
    atomic_size_t unswept_weight;
    wfs_requests requests;
    struct wfs_node *root;
    pthread_mutex_t backing_lock; /* guards each node's `backing` */

    wfs_service service;

    pthread_mutex_t lock; /* guards `session`, `ioctls`, and the closing of the service's server */
    pthread_cond_t changed;
    struct fuse_session *session; /* while it is mounted */
    size_t ioctls;                /* that run on threads of their own */
    atomic_bool stopping;
    atomic_bool has_failed;
    pthread_t keeper;
    bool has_keeper;
    pthread_t watchdog;
    atomic_bool has_watchdog;

} wfs_mount;
