#include "os/watch.h"

#include <linux/magic.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/vfs.h>

#include "base/cleanup.h"

/* Half of the least that Linux gives a user, whose other programs need some too. */
#define MAX_WATCHES 4096
#define ZFS_MAGIC 0x2fc12fc1

struct wfs_watch {
    wfs_watch *next;
    size_t refs;
    int number;
    wfs_writes writes; /* the kernel has it for as long as this is WFS_WRITES_NONE */
};

static bool is_enabled;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest, and every watch */
static int instance = -1;
static wfs_watch *running;
static size_t running_count;

void wfs_watch_enable(void)
{
    is_enabled = true;
}

static bool is_local(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return false;
    switch ((unsigned)system.f_type) {
    case BTRFS_SUPER_MAGIC:
    case EXT4_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case XFS_SUPER_MAGIC:
    case ZFS_MAGIC:
        return true;
    default:
        return false;
    }
}

/* The link to the running watch of that number, or the list's end. */
static wfs_watch **find(int number)
{
    wfs_watch **link = &running;
    while (*link && (*link)->number != number)
        link = &(*link)->next;
    return link;
}

static void end(int number, wfs_writes writes)
{
    wfs_watch **link = find(number);
    if (!*link)
        return;
    (*link)->writes = writes;
    *link = (*link)->next;
    running_count--;
}

/* Stores through a mapping raise no event, so a writer that closes the file may have made some. */
static void take_events(void)
{
    struct inotify_event event;
    while (read(instance, &event, sizeof(event)) == sizeof(event)) {
        end(event.wd, event.mask & IN_MODIFY ? WFS_WRITES_SEEN : WFS_WRITES_UNKNOWN);
        while (event.mask & IN_Q_OVERFLOW && running) {
            inotify_rm_watch(instance, running->number);
            end(running->number, WFS_WRITES_UNKNOWN);
        }
    }
}

wfs_watch *wfs_watch_begin(int fd)
{
    if (!is_enabled || !is_local(fd))
        return NULL;
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    WFS_LOCK(&lock);
    if (instance < 0)
        instance = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    take_events();
    int number = inotify_add_watch(instance, path, IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT);
    if (number < 0)
        return NULL;
    wfs_watch *watch = *find(number);
    if (watch) {
        watch->refs++;
        return watch;
    }
    watch = running_count < MAX_WATCHES ? malloc(sizeof(*watch)) : NULL;
    if (!watch) {
        inotify_rm_watch(instance, number);
        return NULL;
    }
    *watch = (wfs_watch){running, 1, number, WFS_WRITES_NONE};
    running = watch;
    running_count++;
    return watch;
}

wfs_watch *wfs_watch_ref(wfs_watch *watch)
{
    if (!watch)
        return NULL;
    WFS_LOCK(&lock);
    watch->refs++;
    return watch;
}

void wfs_watch_unref(wfs_watch *watch)
{
    if (!watch)
        return;
    WFS_LOCK(&lock);
    if (--watch->refs)
        return;
    if (watch->writes == WFS_WRITES_NONE) {
        inotify_rm_watch(instance, watch->number);
        end(watch->number, WFS_WRITES_UNKNOWN);
    }
    free(watch);
}

wfs_writes wfs_watch_writes(wfs_watch *watch)
{
    if (!watch)
        return WFS_WRITES_UNKNOWN;
    WFS_LOCK(&lock);
    take_events();
    return watch->writes;
}
