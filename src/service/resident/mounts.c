#include "service/resident/mounts.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define SIZE sizeof(wfs_counters)

bool wfs_mounts_have(const wfs_known_mount *mounts, uint64_t volume)
{
    for (const wfs_known_mount *mount = mounts; mount; mount = mount->next)
        if (mount->volume == volume)
            return true;
    return false;
}

/* Any other file could shrink, and raise SIGBUS here. */
static bool can_be_mapped(int fd)
{
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && seals & F_SEAL_SHRINK && fstat(fd, &status) == 0 && status.st_size == SIZE;
}

int wfs_mounts_add(wfs_known_mount **mounts, uint64_t volume, int *fd, wfs_error *error)
{
    if (wfs_mounts_have(*mounts, volume))
        return 0;
    if (*fd < 0)
        return wfs_fail(error, EMFILE, "the service has no room for the mount's descriptor");
    if (!wfs_is_mount_volume(volume) || !can_be_mapped(*fd))
        return wfs_fail(error, EINVAL, "the request lacks a mount's volume or counters");
    WFS_AUTOFREE wfs_known_mount *mount = malloc(sizeof(*mount));
    if (!mount)
        return wfs_fail_memory(error);
    void *counters = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (counters == MAP_FAILED)
        return wfs_fail(error, errno, "cannot map the mount's counters: %m");
    *mount = (wfs_known_mount){*mounts, volume, wfs_steal_fd(fd), counters};
    *mounts = WFS_STEAL(mount);
    return 0;
}

static void remove_first(wfs_known_mount **mounts)
{
    wfs_known_mount *mount = *mounts;
    *mounts = mount->next;
    munmap(mount->counters, SIZE);
    close(mount->fd);
    free(mount);
}

static bool has_ended(const wfs_known_mount *mount)
{
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(mount->fd, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void wfs_mounts_remove_ended(wfs_known_mount **mounts)
{
    while (*mounts) {
        if (has_ended(*mounts))
            remove_first(mounts);
        else
            mounts = &(*mounts)->next;
    }
}

void wfs_mounts_clear(wfs_known_mount **mounts)
{
    while (*mounts)
        remove_first(mounts);
}
