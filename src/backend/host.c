/* The back end for host memory, whose resident copies are sealed memfds. */
#include <assert.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "backend/backend.h"
#include "base/text.h"
#include "os/pages.h"

typedef struct host {
    wfs_backend base;
    wfs_settings settings;
} host;

static int copy(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_progress_hook *progress, wfs_error *error)
{
    assert(!buffers);
    return wfs_transfer_fill(transfer, &((host *)self)->settings, false, progress, error);
}

/* Maps FD on a huge page's boundary, which the kernel chooses only if shmem_enabled is set. */
static char *map_aligned(int fd, uint64_t size)
{
    char *room = wfs_pages_new(size);
    uint64_t used = wfs_mapping_size(size);
    if (!room ||
        mmap(room, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        wfs_pages_free(room, size);
        return MAP_FAILED;
    }
    munmap(room + used, wfs_copy_size(size) - used);
    return room;
}

/* Most systems give shared memory small pages, which read at half the speed of a file's large
 * folios. A collapse asks for a huge one all the same; it needs one page there to start from. */
static void ask_for_huge_pages(char *bytes, uint64_t size)
{
    for (uint64_t at = 0; at + WFS_HUGE_PAGE <= size; at += WFS_HUGE_PAGE)
        if (madvise(bytes + at, 1, MADV_POPULATE_WRITE) < 0 ||
            (madvise(bytes + at, WFS_HUGE_PAGE, MADV_COLLAPSE) < 0 && errno != EAGAIN))
            return;
}

static int load(wfs_backend *self, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_progress_hook *progress, wfs_error *error)
{
    const wfs_settings *settings = &((host *)self)->settings;
    WFS_AUTOCLOSE int fd = memfd_create("weightfs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *bytes = fd < 0 || ftruncate(fd, (off_t)size) < 0 ? MAP_FAILED : map_aligned(fd, size);
    if (bytes == MAP_FAILED)
        return wfs_fail(error, errno, "cannot make %s of shared memory: %m", WFS_SIZE(size));
    /* A spawned worker must not hold a writable mapping, even briefly: sealing would fail. */
    madvise(bytes, size, MADV_DONTFORK);
    madvise(bytes, size, MADV_HUGEPAGE);
    if (node >= 0)
        wfs_numa_bind_memory(node, bytes, size);
    else
        wfs_numa_place_memory(&settings->numa, bytes, size);
    if (transfer->wants_huge_pages)
        ask_for_huge_pages(bytes, size);
    int result = wfs_transfer_add_target(transfer, 0, (uintptr_t)bytes, error);
    if (result == 0)
        result = wfs_transfer_fill(transfer, settings, true, progress, error);
    munmap(bytes, size);
    WFS_TRY(result);
    int seals = transfer->stays_writable ? 0 : F_SEAL_WRITE | F_SEAL_SEAL;
    if (fcntl(fd, F_ADD_SEALS, seals | F_SEAL_SHRINK | F_SEAL_GROW) < 0)
        return wfs_fail(error, errno, "cannot seal the shared memory: %m");
    return wfs_steal_fd(&fd);
}

static int memory(wfs_backend *self, wfs_memory *result, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    *result = (wfs_memory){UINT64_MAX, UINT64_MAX, wfs_mapping_size(1)};
    return 0;
}

static void unpin(wfs_backend *self, const wfs_progress_hook *progress)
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
