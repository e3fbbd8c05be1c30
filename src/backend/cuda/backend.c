/* The back end for a GPU: opens destinations, picks the path, and makes resident copies. */
#include <string.h>

#include "backend/cuda/mapper.h"
#include "backend/cuda/module_version.h"
#include "backend/cuda/queue.h"
#include "backend/cuda/ring.h"
#include "backend/cuda/unpack.h"
#include "base/clock.h"
#include "os/pages.h"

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

static int upload(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    wfs_sides_hold();
    int result = wfs_unpack_and_send(gpu, transfer, progress, error);
    wfs_sides_release();
    return result;
}

static int copy_piece(wfs_gpu *gpu, wfs_transfer *transfer, wfs_error *error)
{
    WFS_LOCK(&gpu->series_lock);
    if (!gpu->mapper && !(gpu->mapper = wfs_mapper_new(gpu)))
        return wfs_fail_memory(error);
    return upload(gpu, transfer, NULL, error);
}

static int copy(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_gpu *gpu = (wfs_gpu *)self;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    if (wfs_gpu_was_reset(gpu))
        return wfs_fail(error, ENOTSUP, "the program has reset the GPU since its first copy");
    if (transfer->series)
        return copy_piece(gpu, transfer, error);
    WFS_AUTO(opened) o = {gpu->cu};
    if (buffers) {
        WFS_TRY(open_buffers(&o, buffers, error));
        WFS_TRY(resolve_targets(transfer, &o, error));
    }
    return upload(gpu, transfer, progress, error);
}

static CUmemAllocationProp shareable(const wfs_gpu *gpu)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->device}};
}

static int fill(wfs_gpu *gpu, wfs_transfer *transfer, uint64_t address, uint64_t size,
                const wfs_progress_hook *progress, wfs_error *error)
{
    /* New device memory is not zeroed, and clients can read the end of the last granule too. */
    uint64_t length = transfer->layout.length;
    if (length < size) {
        WFS_CUDA_TRY(gpu->cu, "zeroing", MemsetD8Async(address + length, 0, size - length, NULL));
        WFS_CUDA_TRY(gpu->cu, "zeroing", StreamSynchronize(NULL));
    }
    WFS_TRY(wfs_transfer_add_target(transfer, 0, address, error));
    return upload(gpu, transfer, progress, error);
}

static int fill_and_export(wfs_gpu *gpu, const wfs_cuda_scope *scope,
                           CUmemGenericAllocationHandle handle, wfs_transfer *transfer,
                           uint64_t size, const wfs_progress_hook *progress, wfs_error *error)
{
    CUdeviceptr address;
    WFS_CUDA_TRY(gpu->cu, "reserving addresses", MemAddressReserve(&address, size, 0, 0, 0));
    int result = wfs_cuda_check(gpu->cu, gpu->cu->MemMap(address, size, 0, handle, 0),
                                "mapping a resident copy", error);
    uint64_t mapped = result == 0 ? size : 0;
    if (result == 0)
        result = wfs_cuda_allow(scope, address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, error);
    if (result == 0)
        result = fill(gpu, transfer, address, size, progress, error);
    wfs_cuda_unmap(gpu->cu, address, mapped, size);
    WFS_TRY(result);
    int fd;
    WFS_CUDA_TRY(gpu->cu, "exporting a resident copy",
                 MemExport(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return fd;
}

static int load(wfs_backend *self, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_gpu *gpu = (wfs_gpu *)self;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    CUmemAllocationProp properties = shareable(gpu);
    CUmemGenericAllocationHandle handle;
    WFS_CUDA_TRY(gpu->cu, "allocating a resident copy", MemCreate(&handle, size, &properties, 0));
    int fd = fill_and_export(gpu, &scope, handle, transfer, size, progress, error);
    gpu->cu->MemRelease(handle);
    return fd;
}

/* Fails after a sticky error, which is how a worker finds that it has to be replaced. */
static int memory(wfs_backend *self, wfs_memory *result, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    static const char doing[] = "asking for the free memory";
    wfs_gpu *gpu = (wfs_gpu *)self;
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

static void unpin(wfs_backend *self, const wfs_progress_hook *progress)
{
    wfs_gpu *gpu = (wfs_gpu *)self;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    if (wfs_cuda_enter(&scope, gpu->device, NULL) == 0)
        wfs_pins_drop(gpu);
}

static void destroy(wfs_backend *self)
{
    wfs_gpu *gpu = (wfs_gpu *)self;
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    bool was_reset = wfs_cuda_enter(&scope, gpu->device, NULL) == 0 && wfs_gpu_was_reset(gpu);
    if (gpu->mapper)
        wfs_mapper_free(gpu->mapper);
    wfs_pins_close(gpu);
    wfs_rings_leave(gpu);
    if (!was_reset)
        wfs_queues_free(gpu);
    gpu->cu->PrimaryRelease(gpu->device);
    pthread_cond_destroy(&gpu->ring_returned);
    pthread_cond_destroy(&gpu->pins_changed);
    free(gpu);
}

static int inspect(wfs_gpu *gpu, const wfs_device *device, wfs_error *error)
{
    WFS_TRY(wfs_cuda_load(&gpu->cu, error));
    WFS_TRY(wfs_cuda_find(gpu->cu, device, &gpu->device, error));
    int host_tables;
    WFS_CUDA_TRY(gpu->cu, "inspecting the GPU",
                 DeviceGetAttribute(
                     &host_tables, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
                     gpu->device));
    gpu->host_tables = host_tables;
    int integrated;
    WFS_CUDA_TRY(gpu->cu, "inspecting the GPU",
                 DeviceGetAttribute(&integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, gpu->device));
    gpu->is_integrated = integrated;
    gpu->may_register_files = wfs_module_spares_files();
    char bus_id[32];
    if (gpu->cu->DeviceGetPCIBusId(bus_id, sizeof(bus_id), gpu->device) == CUDA_SUCCESS)
        gpu->settings.numa.home = wfs_numa_device_node(bus_id, gpu->settings.numa.home);

    /* This reference keeps the context, and the rings in it, alive between calls. */
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    if (!(gpu->side = wfs_side_of(gpu->cu, gpu->device, gpu->settings.owns_gpu)))
        return wfs_fail_memory(error);
    WFS_CUDA_TRY(gpu->cu, "making a context", PrimaryRetain(&gpu->primary, gpu->device));
    wfs_cuda_watch_exit();
    gpu->context_id = wfs_cuda_context_id(gpu->cu);
    return 0;
}

wfs_backend *wfs_cuda_backend_new(const wfs_device *device, const wfs_settings *settings,
                                  wfs_account account, wfs_error *error)
{
    WFS_AUTOFREE wfs_gpu *gpu = malloc(sizeof(*gpu));
    if (!gpu)
        return wfs_fail_memory_null(error);
    *gpu = (wfs_gpu){.base = {copy, load, memory, unpin, destroy},
                     .settings = *settings,
                     .account = account,
                     .series_lock = PTHREAD_MUTEX_INITIALIZER,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .pins_lock = PTHREAD_MUTEX_INITIALIZER,
                     .pins_end = &gpu->pins};
    if (inspect(gpu, device, error) < 0)
        return NULL;
    wfs_cond_init(&gpu->ring_returned);
    wfs_cond_init(&gpu->pins_changed);
    return &WFS_STEAL(gpu)->base;
}
