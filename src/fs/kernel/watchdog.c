#include "fs/kernel/watchdog.h"

#include "base/clock.h"
#include "os/threads.h"

#define PERIOD 0.2
/* Seconds for which an ending daemon waits for its sources and its GPUs. */
#define GRACE 2.0

static bool is_ending(wfs_mount *mount)
{
    WFS_LOCK(&mount->lock);
    return mount->stopping || (mount->session && fuse_session_exited(mount->session));
}

/* The workers go first: once the mount has, their clients take it that nothing is in flight. */
static void end_now(wfs_mount *mount)
{
    WFS_LOCK(&mount->lock);
    wfs_log("ending without waiting any longer for a source or a GPU that does not answer");
    if (mount->service.server) {
        wfs_devices_kill(&mount->service.devices);
        wfs_listener_unlink(wfs_server_listener(mount->service.server));
    }
    if (mount->session)
        fuse_session_unmount(mount->session);
    _exit(mount->has_failed);
}

static void *watch(void *argument)
{
    wfs_mount *mount = argument;
    for (double deadline = 0; mount->has_watchdog;) {
        wfs_requests_watch(&mount->requests, PERIOD);
        if (deadline == 0 && is_ending(mount)) {
            mount->stopping = true;
            deadline = wfs_now() + GRACE;
        }
        if (deadline > 0 && wfs_now() > deadline && mount->has_watchdog)
            end_now(mount);
    }
    return NULL;
}

int wfs_watchdog_start(wfs_mount *mount, wfs_error *error)
{
    mount->has_watchdog = true;
    int result = wfs_thread_start(&mount->watchdog, watch, mount, error);
    if (result < 0)
        mount->has_watchdog = false;
    return result;
}

void wfs_watchdog_stop(wfs_mount *mount)
{
    if (!atomic_exchange(&mount->has_watchdog, false))
        return;
    pthread_mutex_lock(&mount->requests.lock);
    pthread_cond_signal(&mount->requests.interrupted);
    pthread_mutex_unlock(&mount->requests.lock);
    pthread_join(mount->watchdog, NULL);
}
