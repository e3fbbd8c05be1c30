/* What a stock program's runtime asks cuGetProcAddress for: copies from any host memory, and
 * allocations. */
#include <string.h>

#include "fake.h"

static CUresult on_stream(CUdeviceptr to, const void *from, size_t length, CUstream stream)
{
    ENTER(true);
    return work_copy(to, from, length, stream);
}

static CUresult on_threads_stream(CUdeviceptr to, const void *from, size_t length, CUstream stream)
{
    return on_stream(to, from, length, stream ? stream : CU_STREAM_PER_THREAD);
}

static CUresult at_once_for_thread(CUdeviceptr to, const void *from, size_t length)
{
    return on_threads_stream(to, from, length, NULL);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
    return on_stream(dstDevice, srcHost, ByteCount, NULL);
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags)
{
    bool is_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    if (strcmp(symbol, "cuGetProcAddress") == 0)
        *pfn = cudaVersion >= 12000 ? (void *)cuGetProcAddress_v2 : (void *)cuGetProcAddress;
    else if (strcmp(symbol, "cuMemcpyHtoD") == 0 || strcmp(symbol, "cuMemcpy") == 0)
        *pfn = is_per_thread ? at_once_for_thread : cuMemcpyHtoD_v2;
    else if (strcmp(symbol, "cuMemcpyHtoDAsync") == 0 || strcmp(symbol, "cuMemcpyAsync") == 0)
        *pfn = is_per_thread ? on_threads_stream : on_stream;
    else if (strcmp(symbol, "cuMemAlloc") == 0)
        *pfn = cuMemAlloc_v2;
    else if (strcmp(symbol, "cuMemCreate") == 0)
        *pfn = cuMemCreate;
    else
        return CUDA_ERROR_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *symbolStatus)
{
    return cuGetProcAddress(symbol, pfn, cudaVersion, flags);
}
