/* A CUDA runtime on the fake driver, as far as torch needs one to allocate and to copy.
 *
 * Preloaded, it hides those functions of the real runtime, which would refuse the fake driver. It
 * launches no kernel: tests/support/rig/fake_kernels.py computes in their place. As the real one
 * does, it finds its allocations and copies with cuGetProcAddress. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#define MAX_GPUS 4
#define CAPTURE_ID 1

/* The two have the same numbers for their errors. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        cudaError_t result_ = (cudaError_t)(call);                                                 \
        if (result_ != cudaSuccess)                                                                \
            return result_;                                                                        \
    } while (0)

static _Thread_local int current;
static _Thread_local cudaError_t last_error;
static char only_graph;

static cudaError_t enter(void)
{
    static _Atomic(CUcontext) contexts[MAX_GPUS];
    if (!contexts[current]) {
        CUcontext context;
        TRY(cuInit(0));
        TRY(cuDevicePrimaryCtxRetain(&context, current));
        contexts[current] = context;
    }
    return (cudaError_t)cuCtxSetCurrent(contexts[current]);
}

static void *find(const char *name)
{
    int (*finder)(const char *, void **, int, uint64_t, void *) =
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2");
    void *found = NULL;
    finder(name, &found, CUDA_VERSION, 0, NULL);
    return found;
}

#define FOUND(name) ((__typeof__(name) *)find(#name))

/* What <<<...>>> calls first. Any result but 0 leaves the kernel out. */
__attribute__((visibility("default"))) unsigned __cudaPushCallConfiguration(void);
unsigned __cudaPushCallConfiguration(void)
{
    last_error = cudaErrorNoKernelImageForDevice;
    return 1;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDA_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    TRY(cuInit(0));
    return (cudaError_t)cuDeviceGetCount(count);
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    current = device;
    return enter();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    size_t free;
    *prop = (struct cudaDeviceProp){
        .name = "Fake GPU", .major = 9, .warpSize = 32, .memoryBusWidth = 1024};
    TRY(cudaMemGetInfo(&free, &prop->totalGlobalMem));
    return (cudaError_t)cuDeviceGetUuid((CUuuid *)&prop->uuid, device);
}

/* transformers asks for the memory's speed, and divides by it. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    *value = attr == cudaDevAttrMemoryClockRate ? 1000000 : 0;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    TRY(enter());
    return (cudaError_t)cuMemGetInfo(free, total);
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    TRY(enter());
    return (cudaError_t)FOUND(cuMemAlloc)((CUdeviceptr *)devPtr, size);
}

cudaError_t cudaFree(void *devPtr)
{
    TRY(cudaDeviceSynchronize());
    return devPtr ? (cudaError_t)cuMemFree((uintptr_t)devPtr) : cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    TRY(enter());
    return (cudaError_t)cuMemHostAlloc(pHost, size, flags);
}

cudaError_t cudaFreeHost(void *ptr)
{
    TRY(cudaDeviceSynchronize());
    return (cudaError_t)cuMemFreeHost(ptr);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    /* Each leaves its result alone for memory that the driver does not know. */
    cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (uintptr_t)ptr);
    cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)ptr);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    TRY(enter());
    if (kind == cudaMemcpyHostToDevice)
        return (cudaError_t)FOUND(cuMemcpyHtoDAsync)((uintptr_t)dst, src, count, stream);
    if (kind == cudaMemcpyDeviceToHost)
        return (cudaError_t)cuMemcpyDtoHAsync(dst, (uintptr_t)src, count, stream);
    return (cudaError_t)cuMemcpyDtoDAsync((uintptr_t)dst, (uintptr_t)src, count, stream);
}

/* Within a GPU, the real one does not wait either. */
cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    return cudaMemcpyAsync(dst, src, count, kind, NULL);
}

cudaError_t cudaDeviceSynchronize(void)
{
    TRY(enter());
    return (cudaError_t)cuCtxSynchronize();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority)
{
    TRY(enter());
    return (cudaError_t)cuStreamCreate(pStream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    TRY(enter());
    return (cudaError_t)cuStreamSynchronize(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    TRY(enter());
    return (cudaError_t)cuEventCreate(event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    return (cudaError_t)cuEventDestroy(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    TRY(enter());
    return (cudaError_t)cuEventRecord(event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    return (cudaError_t)cuEventSynchronize(event);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    return (cudaError_t)cuEventSynchronize(event);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr)
{
    TRY(enter());
    return (cudaError_t)cuIpcGetMemHandle((CUipcMemHandle *)handle, (uintptr_t)devPtr);
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags)
{
    CUipcMemHandle same;
    memcpy(&same, &handle, sizeof(same));
    TRY(enter());
    return (cudaError_t)cuIpcOpenMemHandle((CUdeviceptr *)devPtr, same, flags);
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr)
{
    TRY(cudaDeviceSynchronize());
    return (cudaError_t)cuIpcCloseMemHandle((uintptr_t)devPtr);
}

/* The other process then has nothing to wait for. */
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event)
{
    *handle = (cudaIpcEventHandle_t){0};
    return cudaDeviceSynchronize();
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle)
{
    return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    return (cudaError_t)cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    TRY(enter());
    return (cudaError_t)cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    TRY(cuStreamEndCapture(stream, pGraph));
    *pGraph = (cudaGraph_t)&only_graph;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *pCaptureStatus)
{
    TRY(enter());
    return (cudaError_t)cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)pCaptureStatus);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
                                     const cudaGraphEdgeData **edgeData_out,
                                     size_t *numDependencies_out)
{
    if (id_out)
        *id_out = CAPTURE_ID;
    if (graph_out)
        *graph_out = (cudaGraph_t)&only_graph;
    if (numDependencies_out)
        *numDependencies_out = 0;
    return cudaStreamIsCapturing(stream, captureStatus_out);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *numNodes)
{
    *numNodes = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    return cudaSuccess;
}
