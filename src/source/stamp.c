#include "source/stamp.h"

#include <string.h>

wfs_stamp wfs_stamp_of(const struct stat *status)
{
    return (wfs_stamp){status->st_dev,
                       status->st_ino,
                       (uint64_t)status->st_size,
                       status->st_mtim.tv_sec,
                       status->st_mtim.tv_nsec,
                       (uint64_t)status->st_ctim.tv_sec * 1000000000 +
                           (uint64_t)status->st_ctim.tv_nsec};
}

bool wfs_stamp_equal(const wfs_stamp *a, const wfs_stamp *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}
