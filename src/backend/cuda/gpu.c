#include "backend/cuda/gpu.h"

#include <string.h>

#include "backend/cuda/driver/driver.h"
#include "base/size.h"

/* Long enough that starting a copy is nothing beside it. */
#define LINK_PROBE (256 * WFS_MIB)
#define LINK_RUNS 9
/* The driver opens the IPC handle of a large allocation a hundred times as fast if its size is a
 * multiple of this. */
#define SHARING_GRANULE (2 * WFS_MIB)

int wfs_gpu_identify(int ordinal, wfs_device *device, wfs_error *error)
{
    const wfs_cuda *cu;
    CUdevice handle;
    WFS_TRY(wfs_cuda_load(&cu, error));
    if (cu->DeviceGet(&handle, ordinal) != CUDA_SUCCESS)
        return wfs_fail(error, ENODEV, "no GPU has the number %d", ordinal);
    return wfs_cuda_name(cu, handle, device, error);
}

int wfs_gpu_locate(uint64_t address, wfs_gpu_allocation *allocation, wfs_error *error)
{
    const wfs_cuda *cu;
    CUdevice device = 0;
    WFS_TRY(wfs_cuda_load(&cu, error));
    WFS_TRY(wfs_cuda_owner(cu, address, &device, error));
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, device, error));

    CUdeviceptr base;
    size_t size;
    CUipcMemHandle handle;
    WFS_CUDA_TRY(cu, "finding the destination's bounds", MemGetAddressRange(&base, &size, address));
    *allocation = (wfs_gpu_allocation){.base = base, .size = size};
    allocation->has_handle = cu->IpcGetMemHandle(&handle, base) == CUDA_SUCCESS;
    if (allocation->has_handle)
        memcpy(&allocation->handle, &handle, sizeof(allocation->handle));
    return wfs_cuda_name(cu, device, &allocation->device, error);
}

static int enter_device(wfs_cuda_scope *scope, const wfs_device *device, wfs_error *error)
{
    const wfs_cuda *cu;
    CUdevice found = 0;
    WFS_TRY(wfs_cuda_load(&cu, error));
    WFS_TRY(wfs_cuda_find(cu, device, &found, error));
    return wfs_cuda_enter(scope, found, error);
}

/* Leaves the scope, but passes its reference to the context on to BLOCK. */
static void hand_over(wfs_cuda_scope *scope, wfs_gpu_block *block, wfs_gpu_block made)
{
    *block = made;
    block->device = scope->device;
    wfs_cuda_leave(scope);
}

int wfs_gpu_reserve(const wfs_device *device, uint64_t size, wfs_gpu_block *block, wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(enter_device(&scope, device, error));
    CUdeviceptr address;
    WFS_CUDA_TRY(scope.cu, "reserving addresses", MemAddressReserve(&address, size, 0, 0, 0));
    hand_over(&scope, block, (wfs_gpu_block){address, size, .is_reserved = true});
    return 0;
}

int wfs_gpu_import(wfs_gpu_block *block, int fd, uint64_t size, bool is_writable, wfs_error *error)
{
    static const char doing[] = "importing a resident copy";
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, block->device, error));
    CUmemGenericAllocationHandle handle;
    WFS_CUDA_TRY(
        scope.cu, doing,
        MemImport(&handle, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    uint64_t at = block->address + block->imported;
    CUresult result = scope.cu->MemMap(at, size, 0, handle, 0);
    scope.cu->MemRelease(handle);
    WFS_TRY(wfs_cuda_check(scope.cu, result, doing, error));
    block->imported += size;
    if (!is_writable)
        return 0;
    return wfs_cuda_allow(&scope, at, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, error);
}

int wfs_gpu_protect(const wfs_gpu_block *block, bool was_written, wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, block->device, error));
    if (was_written)
        WFS_CUDA_TRY(scope.cu, "finishing a published copy", CtxSynchronize());
    return wfs_cuda_allow(&scope, block->address, block->imported, CU_MEM_ACCESS_FLAGS_PROT_READ,
                          error);
}

int wfs_gpu_allocate(const wfs_device *device, uint64_t size, wfs_gpu_block *block,
                     wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(enter_device(&scope, device, error));
    CUdeviceptr address;
    size = wfs_max(size, 1);
    uint64_t rounded = size > SHARING_GRANULE ? wfs_round_up(size, SHARING_GRANULE) : size;
    WFS_CUDA_TRY(scope.cu, "allocating GPU memory", MemAlloc(&address, rounded));
    hand_over(&scope, block, (wfs_gpu_block){address, size});
    return 0;
}

void wfs_gpu_block_clear(wfs_gpu_block *block)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    if (block->address && wfs_cuda_enter(&scope, block->device, NULL) == 0) {
        /* Kernels may still read it. Unmapping does not wait for them, and cuMemFree would keep
         * the other threads from launching while it did. */
        scope.cu->CtxSynchronize();
        if (block->is_reserved)
            wfs_cuda_unmap(scope.cu, block->address, block->imported, block->size);
        else
            scope.cu->MemFree(block->address);
        scope.cu->PrimaryRelease(block->device);
    }
    *block = (wfs_gpu_block){0};
}

int wfs_gpu_read(const wfs_gpu_block *block, uint64_t offset, void *to, uint64_t length,
                 wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, block->device, error));
    if (length)
        WFS_CUDA_TRY(scope.cu, "reading back", MemcpyDtoH(to, block->address + offset, length));
    return 0;
}

int wfs_gpu_set(const wfs_gpu_block *block, uint8_t value, wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, block->device, error));
    WFS_CUDA_TRY(scope.cu, "filling", MemsetD8Async(block->address, value, block->size, NULL));
    WFS_CUDA_TRY(scope.cu, "filling", StreamSynchronize(NULL));
    return 0;
}

typedef struct probe {
    const wfs_cuda *cu;
    void *pinned;
    CUevent start;
    CUevent end;
} probe;

static void probe_clear(probe *p)
{
    if (p->start)
        p->cu->EventDestroy(p->start);
    if (p->end)
        p->cu->EventDestroy(p->end);
    if (p->pinned)
        p->cu->MemFreeHost(p->pinned);
}

static int time_copy(const probe *p, uint64_t to, uint64_t size, float *ms, wfs_error *error)
{
    static const char doing[] = "measuring the link";
    WFS_CUDA_TRY(p->cu, doing, EventRecord(p->start, NULL));
    WFS_CUDA_TRY(p->cu, doing, MemcpyHtoDAsync(to, p->pinned, size, NULL));
    WFS_CUDA_TRY(p->cu, doing, EventRecord(p->end, NULL));
    WFS_CUDA_TRY(p->cu, doing, EventSynchronize(p->end));
    WFS_CUDA_TRY(p->cu, doing, EventElapsedTime(ms, p->start, p->end));
    return 0;
}

static int compare_floats(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

int wfs_gpu_link_speed(const wfs_gpu_block *block, double *speed, wfs_error *error)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, block->device, error));
    WFS_AUTO(probe) p = {scope.cu};
    uint64_t size = wfs_min(block->size, LINK_PROBE);
    WFS_CUDA_TRY(p.cu, "pinning memory", MemHostAlloc(&p.pinned, size, 0));
    WFS_CUDA_TRY(p.cu, "making an event", EventCreate(&p.start, CU_EVENT_DEFAULT));
    WFS_CUDA_TRY(p.cu, "making an event", EventCreate(&p.end, CU_EVENT_DEFAULT));
    memset(p.pinned, 0xa5, size);
    float ms[LINK_RUNS];
    for (size_t run = 0; run < LINK_RUNS; run++)
        WFS_TRY(time_copy(&p, block->address, size, &ms[run], error));
    qsort(ms, LINK_RUNS, sizeof(ms[0]), compare_floats);
    *speed = (double)size * 1e3 / ms[LINK_RUNS / 2];
    return 0;
}

int wfs_gpu_model(const wfs_device *device, char *name, size_t size, wfs_error *error)
{
    const wfs_cuda *cu;
    CUdevice found = 0;
    WFS_TRY(wfs_cuda_load(&cu, error));
    WFS_TRY(wfs_cuda_find(cu, device, &found, error));
    WFS_CUDA_TRY(cu, "naming a GPU", DeviceGetName(name, (int)size, found));
    return 0;
}
