#include "source/cache/handover.h"

#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/size.h"

static const char *const suffixes[] = {"", ".partial", ".used"};

uint64_t wfs_cache_bytes_of(const wfs_digest *name)
{
    WFS_AUTOFREE char *directory = wfs_cache_path();
    uint64_t bytes = 0;
    for (size_t i = 0; directory && i < WFS_COUNT(suffixes); i++) {
        WFS_AUTOFREE char *path = wfs_format("%s/%s%s", directory, name->text, suffixes[i]);
        struct stat status;
        if (path && stat(path, &status) == 0)
            bytes += (uint64_t)status.st_blocks * 512;
    }
    return bytes;
}

void wfs_cache_drop(const wfs_digest *name)
{
    if (!wfs_cache_bytes_of(name))
        return;
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    for (size_t i = 0; lock.fd >= 0 && i < WFS_COUNT(suffixes); i++) {
        WFS_AUTOFREE char *file = wfs_format("%s%s", name->text, suffixes[i]);
        if (file)
            unlinkat(lock.fd, file, 0);
    }
}
