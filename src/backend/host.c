/* The back end for host memory, whose resident copies are sealed memfds. */
#include <fcntl.h>
#include <sys/mman.h>

#include "backend/backend.h"
#include "core/pages.h"
#include "core/text.h"

typedef struct host {
    wfs_backend base;
    wfs_settings settings;
} host;

static int copy(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_watch *watch, wfs_error *error)
{
    if (buffers)
        return wfs_fail(error, ENOTSUP, "host memory of another process cannot be written");
    return wfs_transfer_fill(transfer, &((host *)self)->settings, false, watch, error);
}

static int load(wfs_backend *self, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_watch *watch, wfs_error *error)
{
    const wfs_settings *settings = &((host *)self)->settings;
    WFS_AUTOCLOSE int fd = memfd_create("weightfs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *bytes = fd < 0 || ftruncate(fd, (off_t)size) < 0
                      ? MAP_FAILED
                      : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return wfs_fail(error, errno, "cannot make %s of shared memory: %m", WFS_SIZE(size));
    /* A spawned worker must not hold a writable mapping, even briefly: sealing would fail. */
    madvise(bytes, size, MADV_DONTFORK);
    madvise(bytes, size, MADV_HUGEPAGE);
    if (node >= 0)
        wfs_numa_bind_memory(node, bytes, size);
    else
        wfs_numa_place_memory(&settings->numa, bytes, size);
    int result = wfs_transfer_aim(transfer, 0, (uintptr_t)bytes, error);
    if (result == 0)
        result = wfs_transfer_fill(transfer, settings, true, watch, error);
    munmap(bytes, size);
    WFS_TRY(result);
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return wfs_fail(error, errno, "cannot seal the shared memory: %m");
    return wfs_steal_fd(&fd);
}

static int memory(wfs_backend *self, wfs_memory *result, wfs_error *error)
{
    *result = (wfs_memory){UINT64_MAX, UINT64_MAX, wfs_mapping_size(1)};
    return 0;
}

static void unpin(wfs_backend *self)
{
    /* Host copies pin nothing. */
}

static void destroy(wfs_backend *self)
{
    free(self);
}

wfs_backend *wfs_host_backend_new(const wfs_settings *settings, wfs_error *error)
{
    host *backend = malloc(sizeof(*backend));
    if (!backend)
        return wfs_fail_memory_null(error);
    *backend = (host){{copy, load, memory, unpin, destroy}, *settings};
    return &backend->base;
}
