#include "fs/mount.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "fs/ioctl/call.h"
#include "fs/kernel/watchdog.h"
#include "fs/tree/handle.h"
#include "os/background_call.h"
#include "os/threads.h"

/* Seconds between looks for what has been idle too long. */
#define KEEPER_PERIOD 0.2
/* Seconds for which mounting waits for one checkpoint, once it knows that it will succeed. */
#define MOUNT_PATIENCE 5.0

static void *keep_house(void *argument)
{
    wfs_mount *mount = argument;
    WFS_LOCK(&mount->lock);
    while (!mount->stopping) {
        wfs_wait_until(&mount->changed, &mount->lock, wfs_now() + KEEPER_PERIOD);
        pthread_mutex_unlock(&mount->lock);
        wfs_parsed_sweep(mount);
        wfs_residents_expire(&mount->service.table);
        pthread_mutex_lock(&mount->lock);
    }
    return NULL;
}

/* Returns whether there is something to serve; SETTLED says whether every checkpoint has answered.
 */
static bool parse_top(const wfs_snapshot *top, bool *settled)
{
    bool any = top->subdirectory_count > 0;
    double patience = MOUNT_PATIENCE;
    *settled = !top->is_unsettled;
    for (size_t i = 0; i < top->catalog.count; i++) {
        wfs_parsed *parsed = top->parsed[i];
        bool answered =
            !wfs_fileset_is_pending(parsed->fileset) && wfs_parsed_try_parse(parsed, &patience);
        *settled &= answered;
        any |= answered && !parsed->failure;
    }
    /* Parsing frees many times what it keeps. */
    malloc_trim(0);
    return any;
}

static int read_top(wfs_mount *mount, wfs_error *error)
{
    WFS_AUTOPTR(wfs_snapshot) top = NULL;
    for (bool settled = false; !settled;) {
        if (top)
            wfs_sleep(WFS_POLL_PERIOD);
        if (!top || top->is_unsettled) {
            wfs_snapshot_unref(WFS_STEAL(top));
            WFS_TRY(wfs_folder_snapshot(mount->root->folder, &top, NULL, error));
        }
        if (parse_top(top, &settled))
            return 0;
    }
    if (top->catalog.count || mount->file[0])
        return wfs_fail(error, EIO, "%s: no checkpoint there can be read, so nothing was mounted",
                        mount->source);
    wfs_log("%s holds no checkpoint yet", mount->source);
    return 0;
}

/* An earlier daemon of this mountpoint may still be serving its open files, and its socket. Anyone
 * may connect: to another user without a token, that gives nothing. */
static int listen_for_leases(wfs_mount *mount, wfs_error *error)
{
    wfs_server *server = wfs_service_listen(&mount->service, mount->socket, 0666, error);
    size_t length = strlen(mount->socket);
    if (!server && error->code == EADDRINUSE && mount->has_own_socket_name) {
        snprintf(mount->socket + length, sizeof(mount->socket) - length, ".%d", getpid());
        server = wfs_service_listen(&mount->service, mount->socket, 0666, error);
    }
    WFS_LOCK(&mount->lock);
    mount->service.server = server;
    return server ? 0 : -error->code;
}

static void describe(void *mount, wfs_text *json)
{
    wfs_status_describe(mount, true, json);
}

static void close_leases(wfs_mount *mount)
{
    if (mount->service.server)
        wfs_server_stop(mount->service.server);
    WFS_LOCK(&mount->lock);
    wfs_server_close(WFS_STEAL(mount->service.server));
}

int wfs_mount_open(wfs_mount *mount, const wfs_options *options, wfs_error *error)
{
    *mount = (wfs_mount){.options = options,
                         .uid = geteuid(),
                         .gid = getegid(),
                         .parsed.lock = PTHREAD_MUTEX_INITIALIZER,
                         .folders.lock = PTHREAD_MUTEX_INITIALIZER,
                         .nodes.lock = PTHREAD_MUTEX_INITIALIZER,
                         .handles.lock = PTHREAD_MUTEX_INITIALIZER,
                         .documents.lock = PTHREAD_MUTEX_INITIALIZER,
                         .requests.is_stopping = &mount->stopping,
                         .requests.lock = PTHREAD_MUTEX_INITIALIZER,
                         .fetchers.lock = PTHREAD_MUTEX_INITIALIZER,
                         .fetchers.added = PTHREAD_COND_INITIALIZER,
                         .walks.lock = PTHREAD_MUTEX_INITIALIZER,
                         .top.lock = PTHREAD_MUTEX_INITIALIZER,
                         .backing_lock = PTHREAD_MUTEX_INITIALIZER,
                         .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&mount->changed);
    wfs_cond_init(&mount->requests.interrupted);
    WFS_TRY(wfs_watchdog_start(mount, error));
    WFS_TRY(wfs_mount_resolve_paths(mount, error));
    WFS_TRY(wfs_node_root(mount, &mount->root, error));
    WFS_TRY(read_top(mount, error));

    wfs_service_owner owner = {wfs_mount_is_detached, describe, mount};
    WFS_TRY(wfs_service_open(&mount->service, &options->settings, owner, error));
    WFS_TRY(listen_for_leases(mount, error));
    WFS_TRY(wfs_thread_start(&mount->keeper, keep_house, mount, error));
    mount->has_keeper = true;
    return 0;
}

void wfs_mount_stop(wfs_mount *mount)
{
    WFS_LOCK(&mount->lock);
    mount->stopping = true;
    pthread_cond_broadcast(&mount->changed);
    while (mount->ioctls)
        pthread_cond_wait(&mount->changed, &mount->lock);
}

void wfs_mount_clear(wfs_mount *mount)
{
    wfs_mount_stop(mount);
    wfs_fetchers_clear(&mount->fetchers);
    if (mount->has_keeper)
        pthread_join(mount->keeper, NULL);
    while (wfs_background_calls_running())
        wfs_sleep(1e-4);
    close_leases(mount);
    /* The kernel says nothing of what it still had when the mount ended. */
    wfs_set_each(&mount->handles, wfs_handle_destroy, NULL);
    wfs_set_each(&mount->nodes, wfs_node_destroy, NULL);
    wfs_service_clear(&mount->service);
    wfs_store_unref(mount->top.store);
    wfs_buffer_pool_clear(&mount->buffers);
    wfs_set *sets[] = {&mount->handles, &mount->nodes, &mount->folders, &mount->parsed,
                       &mount->documents};
    for (size_t i = 0; i < WFS_COUNT(sets); i++)
        wfs_table_clear(&sets[i]->table);
    wfs_watchdog_stop(mount);
    pthread_cond_destroy(&mount->requests.interrupted);
    pthread_cond_destroy(&mount->changed);
}
