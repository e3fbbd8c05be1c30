/* Ordinary device allocations, and their IPC handles. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "fake.h"

/* Addresses that are reserved at a time. */
#define STRETCH ((size_t)64 << 30)

/* Names a descriptor of the exporter, so it is void in another pid namespace, as real ones can be.
 */
typedef struct ipc_handle {
    pid_t pid;
    int fd;
    ino_t inode;
} ipc_handle;

static ino_t inode_of(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

/* A real driver puts allocations of whole granules side by side, with nothing between them. */
static uintptr_t next_address(size_t size)
{
    static uintptr_t next;
    static uintptr_t end;
    if (size % GRANULE || size > STRETCH)
        return reserve_addresses(size, GRANULE);
    if (size > end - next) {
        next = reserve_addresses(STRETCH, GRANULE);
        end = next + STRETCH;
    }
    next += size;
    return next - size;
}

static CUresult allocate(enum kind kind, CUdeviceptr *address, size_t size)
{
    int fd;
    if (!size)
        return CUDA_ERROR_INVALID_VALUE;
    TRY(check_allocation(__func__));
    TRY(storage_new(current_context()->gpu, size, &fd));
    *address = region_add(kind, next_address(size), size, fd)->base;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total)
{
    TRY(admit(__func__, true));
    *free = storage_free(current_context()->gpu);
    *total = storage_total();
    if (setting("WFS_FAKE_INTEGRATED", 0))
        *free = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *dptr, size_t bytesize)
{
    ENTER(true);
    return allocate(ALLOCATED, dptr, bytesize);
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    ENTER(true);
    return allocate(POOLED, dptr, bytesize);
}

CUresult cuMemFree_v2(CUdeviceptr dptr)
{
    ENTER(true);
    TRY(spare_launches(__func__));
    region *r = region_at(ALLOCATED | POOLED, dptr);
    return r ? region_remove(r, __func__) : VIOLATION("this is not an allocation");
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    ENTER(true);
    const region *r = region_holding(ON_DEVICE | PINNED, dptr, 1);
    if (!r)
        return CUDA_ERROR_NOT_FOUND;
    if (pbase)
        *pbase = r->base;
    if (psize)
        *psize = r->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    ENTER(false);
    const region *r = region_holding(ON_DEVICE | ON_HOST, ptr, 1);
    if (!r)
        return CUDA_ERROR_INVALID_VALUE;
    const region *range = r->kind == MAPPED ? region_holding(RESERVED, ptr, 1) : r;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)data = r->kind & (MAPPED | POOLED) ? NULL : r->context;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)data = r->kind & ON_DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)data = r->context->ordinal;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)data = ptr;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)data = 0;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(unsigned *)data = r->kind == ALLOCATED;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)data = range->base;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)data = range->size;
        return CUDA_SUCCESS;
    default:
        return VIOLATION("the fake driver does not know this attribute");
    }
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    ENTER(true);
    const region *r = region_holding(ALLOCATED, dptr, 1);
    if (!r)
        return CUDA_ERROR_INVALID_VALUE;
    ipc_handle handle = {getpid(), r->fd, inode_of(r->fd)};
    memset(pHandle, 0, sizeof(*pHandle));
    memcpy(pHandle, &handle, sizeof(handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags)
{
    ENTER(true);
    ipc_handle named;
    memcpy(&named, &handle, sizeof(named));
    if (Flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return VIOLATION("the only flag is CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    if (named.pid == getpid())
        return CUDA_ERROR_INVALID_CONTEXT;
    for (region *r = driver.regions; r; r = r->next)
        if (r->kind == OPENED && inode_of(r->fd) == named.inode) {
            r->opens++;
            *pdptr = r->base;
            return CUDA_SUCCESS;
        }

    char path[64];
    struct stat status;
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", named.pid, named.fd);
    if (stat(path, &status) < 0 || status.st_ino != named.inode)
        return CUDA_ERROR_INVALID_VALUE;
    WFS_AUTOCLOSE int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || !storage_is_of(fd, current_context()->gpu))
        return CUDA_ERROR_INVALID_VALUE;
    size_t size = (size_t)status.st_size;
    region *opened = region_add(OPENED, next_address(size), size, wfs_steal_fd(&fd));
    opened->opens = 1;
    *pdptr = opened->base;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    ENTER(true);
    region *r = region_at(OPENED, dptr);
    if (!r)
        return VIOLATION("this is not an open handle");
    return --r->opens ? CUDA_SUCCESS : region_remove(r, __func__);
}
