/* Virtual-memory allocations. A handle points to a descriptor of the storage. */
#include <fcntl.h>
#include <sys/stat.h>

#include "fake.h"

typedef struct allocation {
    int fd;
    bool exportable;
} allocation;

static CUmemGenericAllocationHandle handle_new(int fd, bool exportable)
{
    allocation *made = malloc(sizeof(*made));
    if (!made || fd < 0)
        abort();
    *made = (allocation){fd, exportable};
    return (uintptr_t)made;
}

static CUresult check_location(const CUmemLocation *location)
{
    bool known = location->type == CU_MEM_LOCATION_TYPE_DEVICE && location->id >= 0 &&
                 location->id < driver.count;
    return known ? CUDA_SUCCESS : VIOLATION("the location is not a GPU");
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(false);
    *granularity = GRANULE;
    return check_location(&prop->location);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    ENTER(true);
    int fd;
    TRY(check_location(&prop->location));
    if (!size || size % GRANULE || flags || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED)
        return VIOLATION("the size is not whole granules, or the type or a flag is wrong");
    TRY(storage_new(driver.contexts[prop->location.id].gpu, size, &fd));
    *handle = handle_new(fd, prop->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(false);
    if (!handle)
        return VIOLATION("there is no handle");
    close(((allocation *)handle)->fd);
    free((allocation *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    ENTER(true);
    const allocation *exported = (allocation *)handle;
    if (handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !exported->exportable || flags)
        return VIOLATION("the allocation was not made for this kind of handle");
    *(int *)shareableHandle = fcntl(exported->fd, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    ENTER(true);
    int fd = (int)(intptr_t)osHandle;
    if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        !storage_is_of(fd, current_context()->gpu))
        return VIOLATION("this is not a descriptor of this GPU's memory");
    *handle = handle_new(fcntl(fd, F_DUPFD_CLOEXEC, 0), false);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    ENTER(true);
    if (!size || size % GRANULE || alignment & (alignment - 1) || flags)
        return VIOLATION("the size is not whole granules, or the alignment or a flag is wrong");
    uintptr_t base = reserve_addresses(size, alignment > GRANULE ? alignment : GRANULE);
    *ptr = region_add(RESERVED, base, size, -1)->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    ENTER(false);
    region *r = region_at(RESERVED, ptr);
    if (!r || r->size != size || region_overlapping(MAPPED, ptr, size))
        return VIOLATION("this is not a whole reservation with nothing mapped");
    return region_remove(r, __func__);
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    ENTER(true);
    struct stat status;
    int fd = ((allocation *)handle)->fd;
    if (!region_holding(RESERVED, ptr, size) || region_overlapping(MAPPED, ptr, size))
        return VIOLATION("the addresses are not reserved and free");
    if (offset || flags || ptr % GRANULE || fstat(fd, &status) < 0 ||
        size != (size_t)status.st_size)
        return VIOLATION("only a whole allocation can be mapped");
    region_add(MAPPED, ptr, size, fcntl(fd, F_DUPFD_CLOEXEC, 0))->access =
        CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    ENTER(false);
    for (size_t done = 0; done < size;) {
        region *r = region_at(MAPPED, ptr + done);
        if (!r || r->size > size - done)
            return VIOLATION("these are not whole mappings");
        done += r->size;
        TRY(region_remove(r, __func__));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    ENTER(true);
    TRY(check_location(&desc->location));
    for (size_t done = 0; done < size;) {
        region *r = region_at(MAPPED, ptr + done);
        if (!r || r->size > size - done || count != 1 ||
            !storage_is_of(r->fd, driver.contexts[desc->location.id].gpu))
            return VIOLATION("these are not whole mappings of that GPU's memory");
        r->access = desc->flags;
        done += r->size;
    }
    return CUDA_SUCCESS;
}
