#include "preload/shared_ranges.h"

#include "preload/interpose.h"

WFS_EXPORTED wfs_shared_ranges wfs_run_shared_1;

bool wfs_shared_ranges_await(const void *from)
{
    wfs_shared_ranges *shared = &wfs_run_shared_1;
    for (uint64_t i = 0; i < shared->count; i++) {
        uint64_t size = shared->ranges[i].size;
        if ((uintptr_t)from - shared->ranges[i].start < size) {
            shared->waits++;
            return true;
        }
    }
    return false;
}
