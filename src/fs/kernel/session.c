#include "fs/kernel/session.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/sysmacros.h>

#include "base/size.h"
#include "fs/kernel/channel.h"
#include "fs/kernel/operations.h"
#include "fs/paths.h"
#include "os/daemonize.h"
#include "os/threads.h"

/* Threads start on demand. Each client that waits for a stalled source occupies one, so any lower
 * limit than libfuse's own would let those clients stop the whole mount. */
#define MAX_THREADS 100000
#define MAX_IDLE_THREADS 256

/* The kernel's 128 KiB makes a round trip of every 32 pages, and INIT can only lower it. */
#define READ_AHEAD_KIB 1024
#define KERNELS_READ_AHEAD_KIB 128

typedef struct announcement {
    wfs_mount *mount;
    int ready;
} announcement;

/* Only root may; for anyone else the default stays. Returns its bytes. After an unmount, DEVICE may
 * be another's. The open file dies with its device, so we ask whose it is after opening that.
 * dprintf would leak its buffer on such a dead file. */
static uint64_t raise_read_ahead(dev_t device)
{
    char path[64];
    snprintf(path, sizeof(path), "/sys/class/bdi/%u:%u/read_ahead_kb", major(device),
             minor(device));
    WFS_AUTOCLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    char value[16];
    size_t length = (size_t)snprintf(value, sizeof(value), "%d", READ_AHEAD_KIB);
    bool is_raised = fd >= 0 && wfs_is_mounted_weightfs(device) && write(fd, value, length) > 0;
    return (is_raised ? READ_AHEAD_KIB : KERNELS_READ_AHEAD_KIB) * WFS_KIB;
}

/* If we have been unmounted already, the mountpoint leads to what we covered. */
static void learn_device(wfs_mount *mount, dev_t found)
{
    if (found != mount->covered.st_dev)
        mount->device = found;
}

/* The device's number is needed from the first open on, so that is not asked of the session. The
 * stat returns once the session's threads have answered it. */
static void *announce(void *argument)
{
    announcement *a = argument;
    wfs_mount *mount = a->mount;
    struct statx known;
    struct stat status;
    if (mount->top.fence) {
        if (statx(AT_FDCWD, mount->mountpoint, AT_STATX_DONT_SYNC, STATX_TYPE, &known) == 0)
            learn_device(mount, makedev(known.stx_dev_major, known.stx_dev_minor));
        if (stat(mount->mountpoint, &status) < 0 || mount->stopping)
            return NULL;
        learn_device(mount, status.st_dev);
        wfs_fetchers_allow(&mount->fetchers, mount->options->settings.tuning.fetchers,
                           mount->device, raise_read_ahead(mount->device));
    }
    if (a->ready >= 0)
        wfs_background_ready(wfs_steal_fd(&a->ready));
    return NULL;
}

static struct fuse_session *new_session(wfs_mount *mount)
{
    WFS_AUTOFREE char *name =
        wfs_format("fsname=%s%s%s", mount->directory, mount->file[0] ? "/" : "", mount->file);
    WFS_AUTOFREE char *options = NULL;
    const char *given = mount->options->mount_options;
    if (!name || fuse_opt_add_opt_escaped(&options, name) < 0 ||
        (given && fuse_opt_add_opt(&options, given) < 0) ||
        (mount->options->shared && fuse_opt_add_opt(&options, "default_permissions") < 0) ||
        fuse_opt_add_opt(&options, "ro,nosuid,nodev,subtype=weightfs") < 0)
        return NULL;
    char *words[] = {"weightfs", "-o", options, NULL};
    struct fuse_args arguments = FUSE_ARGS_INIT(3, words);
    struct fuse_session *session =
        fuse_session_new(&arguments, &wfs_operations, sizeof(wfs_operations), mount);
    fuse_opt_free_args(&arguments);
    return session;
}

static int loop(wfs_mount *mount, struct fuse_session *session, wfs_error *error)
{
    WFS_TRY(wfs_channel_amend(session, error));
    mount->passthrough.channel = fuse_session_fd(session);
#if FUSE_USE_VERSION < 312
    int result = fuse_session_loop_mt(
        session, &(struct fuse_loop_config){.max_idle_threads = MAX_IDLE_THREADS});
#else
    struct fuse_loop_config *config = fuse_loop_cfg_create();
    if (!config)
        return wfs_fail_memory(error);
    fuse_loop_cfg_set_max_threads(config, MAX_THREADS);
    fuse_loop_cfg_set_idle_threads(config, MAX_IDLE_THREADS);
    int result = fuse_session_loop_mt(session, config);
    fuse_loop_cfg_destroy(config);
#endif
    /* A positive result is the signal that asked us to end. */
    errno = -result;
    return result < 0 ? wfs_fail(error, -result, "the connection to the kernel failed: %m") : 0;
}

/* The watchdog unmounts too, if it has to end the daemon. */
static void set_session(wfs_mount *mount, struct fuse_session *session)
{
    WFS_LOCK(&mount->lock);
    if (!session)
        fuse_session_unmount(mount->session);
    mount->session = session;
}

int wfs_session_run(wfs_mount *mount, int ready, wfs_error *error)
{
    wfs_passthrough_prepare(&mount->passthrough, mount->directory);
    struct fuse_session *session = new_session(mount);
    if (!session)
        return wfs_fail(error, EINVAL, "libfuse refuses the mount options");
    announcement a = {mount, ready};
    pthread_t announcer;
    int result =
        fuse_set_signal_handlers(session) < 0 || fuse_session_mount(session, mount->mountpoint) < 0
            ? wfs_fail(error, EIO,
                       "%s: cannot mount; a user needs fusermount3 and write access to the "
                       "directory, and a container needs CAP_SYS_ADMIN",
                       mount->mountpoint)
            : wfs_thread_start(&announcer, announce, &a, error);
    bool announcing = result == 0;
    set_session(mount, session);
    if (announcing)
        result = loop(mount, session, error);
    wfs_mount_stop(mount);
    mount->passthrough.agreed = false;
    set_session(mount, NULL);
    fuse_remove_signal_handlers(session);
    /* We are ending already, within the watchdog's time, and still have a socket to remove. */
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    fuse_session_destroy(session);
    if (announcing)
        pthread_join(announcer, NULL);
    return result;
}
