/* The back end for a GPU: opens destinations, picks the path, and makes resident copies. */
#include <string.h>

#include "backend/cuda/unpack/unpack.h"
#include "os/pages.h"

typedef struct cuda_backend {
    wfs_backend base;
    wfs_gpu gpu;
    wfs_uploader uploader;
    pthread_mutex_t series_lock; /* held through a piece, or two would register the same pages */
} cuda_backend;

/* Another process's allocations, while they are open in this one. */
typedef struct opened {
    const wfs_cuda *cu;
    CUdeviceptr addresses[WFS_COPY_MAX_BUFFERS];
    uint64_t sizes[WFS_COPY_MAX_BUFFERS];
    size_t count;
} opened;

static void opened_clear(opened *o)
{
    while (o->count)
        o->cu->IpcCloseMemHandle(o->addresses[--o->count]);
}

static int open_buffers(opened *o, const wfs_buffers *buffers, wfs_error *error)
{
    for (size_t i = 0; i < buffers->count; i++) {
        CUipcMemHandle handle;
        memcpy(&handle, &buffers->handles[i], sizeof(handle));
        wfs_error cause;
        CUresult result =
            o->cu->IpcOpenMemHandle(&o->addresses[i], handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        if (wfs_cuda_check(o->cu, result, "opening it", &cause) < 0)
            return wfs_fail(error, ENOTSUP,
                            "buffer %zu is not a handle that the daemon can open: %s", i,
                            cause.message);
        o->count++;
        CUdeviceptr base;
        size_t size;
        WFS_CUDA_TRY(o->cu, "finding a buffer's bounds",
                     MemGetAddressRange(&base, &size, o->addresses[i]));
        o->sizes[i] = base + size - o->addresses[i];
    }
    return 0;
}

static int resolve_targets(wfs_transfer *transfer, const opened *o, wfs_error *error)
{
    for (size_t i = 0; i < transfer->target_count; i++) {
        wfs_target *target = &transfer->targets[i];
        uint64_t size = target->buffer < o->count ? o->sizes[target->buffer] : 0;
        if (!wfs_within(target->address, target->length, size))
            return wfs_fail(error, EINVAL,
                            "%ju bytes at %ju pass the end of buffer %ju, whose allocation has %ju",
                            (uintmax_t)target->length, (uintmax_t)target->address,
                            (uintmax_t)target->buffer, (uintmax_t)size);
        target->address += o->addresses[target->buffer];
    }
    return 0;
}

static int upload(cuda_backend *self, wfs_transfer *transfer, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    wfs_sides_hold();
    int result = wfs_unpack_and_send(&self->uploader, transfer, progress, error);
    wfs_sides_release();
    return result;
}

static int copy_piece(cuda_backend *self, wfs_transfer *transfer, wfs_error *error)
{
    WFS_LOCK(&self->series_lock);
    return upload(self, transfer, NULL, error);
}

static int copy(wfs_backend *base, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_progress_hook *progress, wfs_error *error)
{
    cuda_backend *self = (cuda_backend *)base;
    const wfs_gpu *gpu = &self->gpu;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    if (wfs_gpu_was_reset(gpu))
        return wfs_fail(error, ENOTSUP, "the program has reset the GPU since its first copy");
    if (transfer->series)
        return copy_piece(self, transfer, error);
    WFS_AUTO(opened) o = {gpu->cu};
    if (buffers) {
        WFS_TRY(open_buffers(&o, buffers, error));
        WFS_TRY(resolve_targets(transfer, &o, error));
    }
    return upload(self, transfer, progress, error);
}

static CUmemAllocationProp shareable(const wfs_gpu *gpu)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->device}};
}

static int fill(cuda_backend *self, wfs_transfer *transfer, uint64_t address, uint64_t size,
                const wfs_progress_hook *progress, wfs_error *error)
{
    const wfs_gpu *gpu = &self->gpu;
    /* New device memory is not zeroed, and clients can read the end of the last granule too. */
    uint64_t length = transfer->layout.length;
    if (length < size) {
        WFS_CUDA_TRY(gpu->cu, "zeroing", MemsetD8Async(address + length, 0, size - length, NULL));
        WFS_CUDA_TRY(gpu->cu, "zeroing", StreamSynchronize(NULL));
    }
    WFS_TRY(wfs_transfer_add_target(transfer, 0, address, error));
    return upload(self, transfer, progress, error);
}

static int fill_and_export(cuda_backend *self, const wfs_cuda_scope *scope,
                           CUmemGenericAllocationHandle handle, wfs_transfer *transfer,
                           uint64_t size, const wfs_progress_hook *progress, wfs_error *error)
{
    const wfs_gpu *gpu = &self->gpu;
    CUdeviceptr address;
    WFS_CUDA_TRY(gpu->cu, "reserving addresses", MemAddressReserve(&address, size, 0, 0, 0));
    int result = wfs_cuda_check(gpu->cu, gpu->cu->MemMap(address, size, 0, handle, 0),
                                "mapping a resident copy", error);
    uint64_t mapped = result == 0 ? size : 0;
    if (result == 0)
        result = wfs_cuda_allow(scope, address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, error);
    if (result == 0)
        result = fill(self, transfer, address, size, progress, error);
    wfs_cuda_unmap(gpu->cu, address, mapped, size);
    WFS_TRY(result);
    int fd;
    WFS_CUDA_TRY(gpu->cu, "exporting a resident copy",
                 MemExport(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return fd;
}

static int load(wfs_backend *base, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_progress_hook *progress, wfs_error *error)
{
    cuda_backend *self = (cuda_backend *)base;
    const wfs_gpu *gpu = &self->gpu;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    CUmemAllocationProp properties = shareable(gpu);
    CUmemGenericAllocationHandle handle;
    WFS_CUDA_TRY(gpu->cu, "allocating a resident copy", MemCreate(&handle, size, &properties, 0));
    int fd = fill_and_export(self, &scope, handle, transfer, size, progress, error);
    gpu->cu->MemRelease(handle);
    return fd;
}

/* Fails after a sticky error, which is how a worker finds that it has to be replaced. */
static int memory(wfs_backend *base, wfs_memory *result, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    static const char doing[] = "asking for the free memory";
    cuda_backend *self = (cuda_backend *)base;
    const wfs_gpu *gpu = &self->gpu;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    CUmemAllocationProp properties = shareable(gpu);
    size_t available;
    size_t total;
    size_t granule;
    WFS_CUDA_TRY(gpu->cu, doing, MemGetInfo(&available, &total));
    /* A virtual GPU may have no virtual-memory calls, which only resident copies need. */
    if (gpu->cu->MemGetGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) !=
        CUDA_SUCCESS)
        granule = 0;
    /* The driver counts the page cache as used, though the kernel would give it up. */
    if (gpu->is_integrated)
        available = wfs_min(wfs_max(available, wfs_available_memory()), total);
    *result = (wfs_memory){available, total, granule};
    return 0;
}

static void unpin(wfs_backend *base, const wfs_progress_hook *progress)
{
    cuda_backend *self = (cuda_backend *)base;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    if (wfs_cuda_enter(&scope, self->gpu.device, NULL) == 0)
        wfs_pins_drop(&self->uploader.pins);
}

static void destroy(wfs_backend *base)
{
    cuda_backend *self = (cuda_backend *)base;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    bool has_entered = wfs_cuda_enter(&scope, self->gpu.device, NULL) == 0;
    wfs_uploader_clear(&self->uploader, has_entered && wfs_gpu_was_reset(&self->gpu));
    wfs_gpu_close(&self->gpu);
    free(self);
}

wfs_backend *wfs_cuda_backend_new(const wfs_device *device, const wfs_settings *settings,
                                  wfs_account account, wfs_error *error)
{
    WFS_AUTOFREE cuda_backend *self = malloc(sizeof(*self));
    if (!self)
        return wfs_fail_memory_null(error);
    *self = (cuda_backend){.base = {copy, load, memory, unpin, destroy},
                           .gpu = {.settings = *settings, .account = account},
                           .series_lock = PTHREAD_MUTEX_INITIALIZER};
    if (wfs_gpu_open(&self->gpu, device, error) < 0)
        return NULL;
    wfs_uploader_init(&self->uploader, &self->gpu);
    return &WFS_STEAL(self)->base;
}
