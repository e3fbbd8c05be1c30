#include "service/client/volume.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/hash.h"

/* From Linux 5.8 on. Before that, only a change of the device shows a mount. */
#ifndef STATX_ATTR_MOUNT_ROOT
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

static uint64_t device_of(const struct statx *status)
{
    return (uint64_t)status->stx_dev_major << 32 | status->stx_dev_minor;
}

/* Not the mount's or the namespace's own number, which the next container is given again. */
wfs_volume wfs_volume_of(const char *path)
{
    char buffer[PATH_MAX + NAME_MAX + 1];
    snprintf(buffer, sizeof(buffer), "%s", path);
    struct statx top = {0};
    bool is_root = false;
    for (char *at = buffer; at[0] == '/' && !is_root; at = dirname(at)) {
        struct statx status;
        bool exists = statx(AT_FDCWD, at, AT_SYMLINK_NOFOLLOW | AT_STATX_DONT_SYNC,
                            STATX_TYPE | STATX_INO, &status) == 0;
        /* On an overlay, a file has another device than its directory. */
        if (exists && S_ISDIR(top.stx_mode) && device_of(&status) != device_of(&top))
            break;
        is_root = strspn(at, "/") == strlen(at);
        if (!exists)
            continue;
        top = status;
        if (top.stx_attributes & STATX_ATTR_MOUNT_ROOT)
            break;
    }
    return (wfs_volume){wfs_hash_number(device_of(&top), top.stx_ino) | 1, is_root};
}
