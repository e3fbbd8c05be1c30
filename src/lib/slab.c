/* The slabs of <weightfs/slab.h>. */
#include <weightfs/slab.h>

#include <inttypes.h>
#include <sys/mman.h>

#include "backend/cuda/gpu.h"
#include "lib/checkpoint.h"
#include "lib/waiting.h"
#include "os/pages.h"

/* At most one of the three is set. */
struct wfs_slab {
    void *pages;
    void *mapping;
    wfs_gpu_block block;
    uint64_t size;
};

WFS_DEFINE_AUTOPTR(wfs_slab, wfs_slab_free)

static int allocate(wfs_slab *slab, const char *name, wfs_error *error)
{
    wfs_device device;
    WFS_TRY(wfs_device_parse(name, &device, error));
    if (!slab->size)
        return 0;
    if (device.type != WFS_DEVICE_CPU)
        return wfs_gpu_allocate(&device, slab->size, &slab->block, error);
    slab->pages = wfs_pages_new(slab->size);
    return slab->pages ? 0 : wfs_fail_memory(error);
}

wfs_slab *wfs_slab_new(const char *device, uint64_t size, wfs_error *error)
{
    WFS_AUTOPTR(wfs_slab) slab = calloc(1, sizeof(*slab));
    if (!slab)
        return wfs_fail_memory_null(error);
    slab->size = size;
    return allocate(slab, device, error) < 0 ? NULL : WFS_STEAL(slab);
}

int wfs_checkpoint_origin(wfs_checkpoint *checkpoint, size_t index, wfs_tensor_origin *origin,
                          wfs_error *error)
{
    wfs_error cause;
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, &cause);
    if (!manifest)
        return wfs_fail_with(error, &cause);
    if (index >= manifest->tensor_count)
        return wfs_fail(error, EINVAL, "%s: it has no tensor number %zu",
                        wfs_checkpoint_path(checkpoint), index);
    const wfs_manifest_tensor *stored = &manifest->tensors[index];
    if (stored->decoder)
        *origin = (wfs_tensor_origin){.file = WFS_NO_FILE};
    else
        *origin = (wfs_tensor_origin){.file = stored->source, .offset = stored->source_offset};
    return 0;
}

static int map(wfs_slab *slab, wfs_source *source, wfs_error *error)
{
    slab->size = wfs_source_size(source);
    if (!slab->size)
        return 0;
    WFS_WAITING(waiting, NULL);
    WFS_TRY(wfs_source_hold(source, error));
    int fd = wfs_source_fetch(source, error);
    if (fd < 0) {
        wfs_source_release(source);
        return fd;
    }
    int result = 0;
    void *bytes =
        mmap(NULL, slab->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (bytes == MAP_FAILED)
        result = wfs_fail(error, errno, "%s: cannot be mapped: %m", wfs_source_path(source));
    else
        slab->mapping = bytes;
    wfs_source_release(source);
    return result;
}

wfs_slab *wfs_slab_map(wfs_checkpoint *checkpoint, uint64_t file, wfs_error *error)
{
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, error);
    if (!manifest)
        return NULL;
    if (file >= manifest->source_count)
        return wfs_fail_null(error, EINVAL, "%s: it has no file number %" PRIu64,
                             wfs_checkpoint_path(checkpoint), file);
    WFS_AUTOPTR(wfs_slab) slab = calloc(1, sizeof(*slab));
    if (!slab)
        return wfs_fail_memory_null(error);
    return map(slab, manifest->sources[file], error) < 0 ? NULL : WFS_STEAL(slab);
}

void *wfs_slab_data(const wfs_slab *slab)
{
    if (slab->pages)
        return slab->pages;
    return slab->mapping ? slab->mapping : wfs_pointer(slab->block.address);
}

uint64_t wfs_slab_size(const wfs_slab *slab)
{
    return slab->size;
}

void wfs_slab_free(wfs_slab *slab)
{
    if (!slab)
        return;
    wfs_pages_free(slab->pages, slab->size);
    if (slab->mapping)
        munmap(slab->mapping, slab->size);
    wfs_gpu_block_clear(&slab->block);
    free(slab);
}
