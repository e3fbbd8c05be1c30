#include "fs/mount.h"

#include <malloc.h>

#include "core/clock.h"
#include "core/team.h"
#include "fs/handle.h"
#include "fs/node.h"

/* Seconds between looks for what has been idle too long. */
#define KEEPER_PERIOD 0.2

static void *keep_house(void *argument)
{
    wfs_mount *mount = argument;
    WFS_LOCK(&mount->lock);
    while (!mount->stopping) {
        wfs_wait_until(&mount->changed, &mount->lock, wfs_now() + KEEPER_PERIOD);
        pthread_mutex_unlock(&mount->lock);
        wfs_residents_expire(&mount->residents);
        pthread_mutex_lock(&mount->lock);
    }
    return NULL;
}

static int read_top(wfs_mount *mount, wfs_error *error)
{
    WFS_AUTOPTR(wfs_snapshot) top = NULL;
    WFS_TRY(wfs_folder_snapshot(mount->root->folder, &top, NULL, error));
    size_t readable = 0;
    for (size_t i = 0; i < top->catalog.count; i++) {
        const wfs_model *model;
        readable += wfs_slot_model(top->slots[i], &model, NULL) == 0;
    }
    /* Parsing frees many times what it keeps. */
    malloc_trim(0);
    if (readable || top->subdirectory_count)
        return 0;
    if (top->catalog.count || mount->file[0])
        return wfs_fail(error, EIO, "%s: no checkpoint there can be read, so nothing was mounted",
                        mount->options->source);
    wfs_log("%s holds no checkpoint yet", mount->options->source);
    return 0;
}

int wfs_mount_open(wfs_mount *mount, const wfs_options *options, wfs_error *error)
{
    *mount = (wfs_mount){.options = options,
                         .uid = geteuid(),
                         .gid = getegid(),
                         .slots.lock = PTHREAD_MUTEX_INITIALIZER,
                         .folders.lock = PTHREAD_MUTEX_INITIALIZER,
                         .nodes.lock = PTHREAD_MUTEX_INITIALIZER,
                         .handles.lock = PTHREAD_MUTEX_INITIALIZER,
                         .backing_lock = PTHREAD_MUTEX_INITIALIZER,
                         .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&mount->changed);
    WFS_TRY(wfs_mount_resolve_paths(mount, error));
    wfs_error warning;
    if (wfs_numa_check(&options->settings.numa, &warning) < 0)
        wfs_log("%s", warning.message);
    WFS_TRY(wfs_node_root(mount, &mount->root, error));
    WFS_TRY(read_top(mount, error));

    WFS_TRY(wfs_devices_open(&mount->devices, &options->settings, error));
    wfs_residents_open(&mount->residents, &mount->devices);
    mount->leases = wfs_leases_open(&mount->residents, mount->socket, error);
    if (!mount->leases)
        return -error->code;
    WFS_TRY(wfs_thread_start(&mount->keeper, keep_house, mount, error));
    mount->has_keeper = true;
    return 0;
}

void wfs_mount_stop(wfs_mount *mount)
{
    WFS_LOCK(&mount->lock);
    mount->stopping = true;
    pthread_cond_broadcast(&mount->changed);
    while (mount->requests)
        pthread_cond_wait(&mount->changed, &mount->lock);
}

void wfs_mount_clear(wfs_mount *mount)
{
    wfs_mount_stop(mount);
    if (mount->has_keeper)
        pthread_join(mount->keeper, NULL);
    wfs_leases_close(mount->leases);
    /* The kernel says nothing of what it still had when the mount ended. */
    wfs_set_empty(&mount->handles, wfs_handle_destroy, NULL);
    wfs_set_empty(&mount->nodes, wfs_node_destroy, NULL);
    wfs_residents_clear(&mount->residents);
    wfs_devices_clear(&mount->devices);
    wfs_buffer_pool_clear(&mount->buffers);
    free(mount->folders.buckets);
    free(mount->slots.buckets);
    pthread_cond_destroy(&mount->changed);
}
