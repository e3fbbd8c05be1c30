#include "source/memory.h"

#include <string.h>

static int read_memory(void *bytes, uint64_t offset, struct iovec *vectors, size_t count,
                       wfs_error *error)
{
    for (size_t i = 0; i < count; offset += vectors[i++].iov_len)
        memcpy(vectors[i].iov_base, (const char *)bytes + offset, vectors[i].iov_len);
    return 0;
}

static int check_memory(void *bytes, wfs_error *error)
{
    return 0;
}

static void leave_memory(void *bytes)
{
}

wfs_source *wfs_source_of_memory(const void *bytes, uint64_t size, const char *name)
{
    static const wfs_source_kind kind = {
        .is_memory = true, .read = read_memory, .check = check_memory, .free = leave_memory};
    wfs_stamp stamp = {.device = WFS_NO_DEVICE, .inode = (uintptr_t)bytes, .size = size};
    return wfs_source_of_kind(&kind, (void *)bytes, name, &stamp);
}
