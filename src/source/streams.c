#include "source/streams.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "source/interrupt.h"
#include "source/local_file.h"

#define FUSE_MAGIC 0x65735546
/* Their runs share the memory for reading ahead, so these are 32 MiB long. In shorter ones, more of
 * what a daemon has read ahead itself is wasted. */
#define DEFAULT_STREAMS 8
#define LONGEST_RUN (64 * WFS_MIB)
/* The kernel may split a longer read into requests that overtake each other, which are jumps. */
#define STEP (128 * WFS_KIB)

WFS_DEFINE_AUTOPTR(FILE, fclose)

/* These have FUSE's magic number too, but disks or memory behind them. */
static bool is_known_to_seek_well(const char *type)
{
    static const char *const types[] = {"fuse.weightfs ", "fuse.fuse-overlayfs ", "fuse.mergerfs ",
                                        "fuseblk", "virtiofs "};
    for (size_t i = 0; i < WFS_COUNT(types); i++)
        if (strncmp(type, types[i], strlen(types[i])) == 0)
            return true;
    return false;
}

bool wfs_streams_suit(int fd, uint64_t device)
{
    struct statfs system;
    if (major(device) != 0 || fstatfs(fd, &system) < 0 || system.f_type != FUSE_MAGIC)
        return false;
    char number[32];
    snprintf(number, sizeof(number), " 0:%u /", minor(device));
    WFS_AUTOPTR(FILE) mounts = fopen("/proc/self/mountinfo", "re");
    WFS_AUTOFREE char *line = NULL;
    for (size_t room = 0; mounts && getline(&line, &room, mounts) > 0;) {
        const char *type = strstr(line, " - ");
        if (type && strstr(line, number))
            return !is_known_to_seek_well(type + strlen(" - "));
    }
    return false;
}

/* Past the page cache if it can be, since every open of the file may empty that, and the kernel
 * would then ask again for what it had read ahead. */
static int open_again(int fd)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    int direct = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    return direct >= 0 ? direct : open(path, O_RDONLY | O_CLOEXEC);
}

/* A direct read may need a whole page at the end, which a run's buffer has. */
static int fetch(void *context, wfs_http_range *range, wfs_error *error)
{
    const wfs_streams *streams = context;
    WFS_AUTOCLOSE int own = open_again(streams->fd);
    int fd = own >= 0 ? own : streams->fd;
    uint64_t end = wfs_round_up(range->length, WFS_DIRECT_ALIGNMENT);
    while (range->filled < range->length) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, streams->name);
        uint64_t at = range->offset + range->filled;
        size_t room = wfs_min(end - range->filled, STEP);
        ssize_t count = TEMP_FAILURE_RETRY(pread(fd, range->to + range->filled, room, (off_t)at));
        if (count < 0 && errno == EINVAL && fd == own) {
            fd = streams->fd;
            continue;
        }
        if (count < 0)
            return wfs_fail(error, EIO, "%s: cannot read at byte %ju: %m", streams->name,
                            (uintmax_t)at);
        if (count == 0)
            return wfs_fail(error, EIO, "%s: truncated: there is nothing to read at byte %ju",
                            streams->name, (uintmax_t)at);
        range->filled = wfs_min(range->filled + (uint64_t)count, range->length);
        range->on_progress(range);
    }
    return 0;
}

wfs_streams *wfs_streams_new(int fd, const char *name, uint64_t size, unsigned count,
                             wfs_error *error)
{
    WFS_AUTOFREE wfs_streams *streams = malloc(sizeof(*streams));
    if (!streams)
        return wfs_fail_memory_null(error);
    wfs_object_origin origin = {
        .name = name, .size = size, .longest_run = LONGEST_RUN, .fetch = fetch, .context = streams};
    wfs_remote_settings settings = {.connections = count ? count : DEFAULT_STREAMS};
    *streams = (wfs_streams){wfs_object_new(&origin, &settings, error), fd, name};
    if (!streams->object)
        return NULL;
    if (wfs_object_open(streams->object, error) == 0)
        return WFS_STEAL(streams);
    wfs_object_free(streams->object);
    return NULL;
}

void wfs_streams_free(wfs_streams *streams)
{
    if (!streams)
        return;
    wfs_object_close(streams->object);
    wfs_object_free(streams->object);
    free(streams);
}
