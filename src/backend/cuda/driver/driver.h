/* The CUDA driver, loaded on first use so that one binary runs with or without it. */
#pragma once

#include <cuda.h>

#include "backend/backend.h"

/* Each function by the versioned symbol that has this signature in every driver since 11.4. */
#define WFS_CUDA_FUNCTIONS(X)                                                                      \
    X(Init, "cuInit", (unsigned))                                                                  \
    X(GetErrorString, "cuGetErrorString", (CUresult, const char **))                               \
    X(DeviceGetCount, "cuDeviceGetCount", (int *))                                                 \
    X(DeviceGet, "cuDeviceGet", (CUdevice *, int))                                                 \
    X(DeviceGetUuid, "cuDeviceGetUuid_v2", (CUuuid *, CUdevice))                                   \
    X(DeviceGetName, "cuDeviceGetName", (char *, int, CUdevice))                                   \
    X(DeviceGetPCIBusId, "cuDeviceGetPCIBusId", (char *, int, CUdevice))                           \
    X(DeviceGetAttribute, "cuDeviceGetAttribute", (int *, CUdevice_attribute, CUdevice))           \
    X(PrimaryRetain, "cuDevicePrimaryCtxRetain", (CUcontext *, CUdevice))                          \
    X(PrimaryRelease, "cuDevicePrimaryCtxRelease_v2", (CUdevice))                                  \
    X(PrimaryGetState, "cuDevicePrimaryCtxGetState", (CUdevice, unsigned *, int *))                \
    X(CtxCreate, "cuCtxCreate_v2", (CUcontext *, unsigned, CUdevice))                              \
    X(CtxDestroy, "cuCtxDestroy_v2", (CUcontext))                                                  \
    X(CtxSetLimit, "cuCtxSetLimit", (CUlimit, size_t))                                             \
    X(CtxGetCurrent, "cuCtxGetCurrent", (CUcontext *))                                             \
    X(CtxPush, "cuCtxPushCurrent_v2", (CUcontext))                                                 \
    X(CtxSynchronize, "cuCtxSynchronize", (void))                                                  \
    X(CtxPop, "cuCtxPopCurrent_v2", (CUcontext *))                                                 \
    X(ExchangeCaptureMode, "cuThreadExchangeStreamCaptureMode", (CUstreamCaptureMode *))           \
    X(MemGetInfo, "cuMemGetInfo_v2", (size_t *, size_t *))                                         \
    X(MemAlloc, "cuMemAlloc_v2", (CUdeviceptr *, size_t))                                          \
    X(MemFree, "cuMemFree_v2", (CUdeviceptr))                                                      \
    X(MemGetAddressRange, "cuMemGetAddressRange_v2", (CUdeviceptr *, size_t *, CUdeviceptr))       \
    X(PointerGetAttribute, "cuPointerGetAttribute", (void *, CUpointer_attribute, CUdeviceptr))    \
    X(MemHostAlloc, "cuMemHostAlloc", (void **, size_t, unsigned))                                 \
    X(MemFreeHost, "cuMemFreeHost", (void *))                                                      \
    X(MemHostRegister, "cuMemHostRegister_v2", (void *, size_t, unsigned))                         \
    X(MemHostUnregister, "cuMemHostUnregister", (void *))                                          \
    X(MemHostGetDevicePointer, "cuMemHostGetDevicePointer_v2", (CUdeviceptr *, void *, unsigned))  \
    X(MemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2", (CUdeviceptr, const void *, size_t, CUstream))      \
    X(MemcpyDtoH, "cuMemcpyDtoH_v2", (void *, CUdeviceptr, size_t))                                \
    X(MemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2", (void *, CUdeviceptr, size_t, CUstream))            \
    X(MemsetD8Async, "cuMemsetD8Async", (CUdeviceptr, unsigned char, size_t, CUstream))            \
    X(StreamCreate, "cuStreamCreate", (CUstream *, unsigned))                                      \
    X(StreamDestroy, "cuStreamDestroy_v2", (CUstream))                                             \
    X(StreamSynchronize, "cuStreamSynchronize", (CUstream))                                        \
    X(StreamIsCapturing, "cuStreamIsCapturing", (CUstream, CUstreamCaptureStatus *))               \
    X(EventCreate, "cuEventCreate", (CUevent *, unsigned))                                         \
    X(EventDestroy, "cuEventDestroy_v2", (CUevent))                                                \
    X(EventRecord, "cuEventRecord", (CUevent, CUstream))                                           \
    X(EventQuery, "cuEventQuery", (CUevent))                                                       \
    X(EventSynchronize, "cuEventSynchronize", (CUevent))                                           \
    X(EventElapsedTime, "cuEventElapsedTime", (float *, CUevent, CUevent))                         \
    X(IpcGetMemHandle, "cuIpcGetMemHandle", (CUipcMemHandle *, CUdeviceptr))                       \
    X(IpcOpenMemHandle, "cuIpcOpenMemHandle_v2", (CUdeviceptr *, CUipcMemHandle, unsigned))        \
    X(IpcCloseMemHandle, "cuIpcCloseMemHandle", (CUdeviceptr))                                     \
    X(MemGetGranularity, "cuMemGetAllocationGranularity",                                          \
      (size_t *, const CUmemAllocationProp *, CUmemAllocationGranularity_flags))                   \
    X(MemCreate, "cuMemCreate",                                                                    \
      (CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long))   \
    X(MemRelease, "cuMemRelease", (CUmemGenericAllocationHandle))                                  \
    X(MemExport, "cuMemExportToShareableHandle",                                                   \
      (void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long))       \
    X(MemImport, "cuMemImportFromShareableHandle",                                                 \
      (CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType))                         \
    X(MemAddressReserve, "cuMemAddressReserve",                                                    \
      (CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long))                            \
    X(MemAddressFree, "cuMemAddressFree", (CUdeviceptr, size_t))                                   \
    X(MemMap, "cuMemMap",                                                                          \
      (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))             \
    X(MemUnmap, "cuMemUnmap", (CUdeviceptr, size_t))                                               \
    X(MemSetAccess, "cuMemSetAccess", (CUdeviceptr, size_t, const CUmemAccessDesc *, size_t))      \
    X(ModuleLoadData, "cuModuleLoadData", (CUmodule *, const void *))                              \
    X(ModuleUnload, "cuModuleUnload", (CUmodule))                                                  \
    X(ModuleGetFunction, "cuModuleGetFunction", (CUfunction *, CUmodule, const char *))            \
    X(LaunchKernel, "cuLaunchKernel",                                                              \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, \
       void **, void **))

typedef struct wfs_cuda {
#define WFS_CUDA_MEMBER(member, symbol, parameters) CUresult(*member) parameters;
    WFS_CUDA_FUNCTIONS(WFS_CUDA_MEMBER)
#undef WFS_CUDA_MEMBER
    CUresult (*CtxGetId)(CUcontext, unsigned long long *); /* NULL before CUDA 12 */
} wfs_cuda;

/* A GPU's primary context, retained and current on this thread until it is cleared. Meanwhile
 * this thread's calls, such as a registration, do not spoil a graph that another is capturing. */
typedef struct wfs_cuda_scope {
    const wfs_cuda *cu;
    CUdevice device;
    CUcontext context;
    CUstreamCaptureMode capture_mode; /* the one to go back to */
} wfs_cuda_scope;

/* Points CU at the process's one table; ENODEV if there is no driver or no GPU. */
int wfs_cuda_load(const wfs_cuda **cu, wfs_error *error);
int wfs_cuda_find(const wfs_cuda *cu, const wfs_device *device, CUdevice *found, wfs_error *error);
int wfs_cuda_name(const wfs_cuda *cu, CUdevice handle, wfs_device *device, wfs_error *error);
/* The GPU whose memory ADDRESS is; EINVAL if none's. */
int wfs_cuda_owner(const wfs_cuda *cu, uint64_t address, CUdevice *owner, wfs_error *error);
int wfs_cuda_enter(wfs_cuda_scope *scope, CUdevice device, wfs_error *error);
/* Ends a scope, but leaves its reference to the context to the caller. */
void wfs_cuda_leave(wfs_cuda_scope *scope);
void wfs_cuda_scope_clear(wfs_cuda_scope *scope);
/* Of the current context, which gets another when it is reset. 0 if the driver does not say. */
unsigned long long wfs_cuda_context_id(const wfs_cuda *cu);

/* Another context, current on this thread until it is cleared. `cu` is NULL if that failed. */
typedef struct wfs_cuda_visit {
    const wfs_cuda *cu;
} wfs_cuda_visit;

wfs_cuda_visit wfs_cuda_visit_begin(const wfs_cuda *cu, CUcontext context);
void wfs_cuda_visit_clear(wfs_cuda_visit *visit);

/* Calls from a thread that nobody waits for. The driver takes itself apart when the process ends,
 * and no such thread may be inside it then. So the end waits, a second at most, until this is
 * cleared. */
typedef struct wfs_cuda_background {
    bool has_begun;
} wfs_cuda_background;

/* Before the first such thread starts, and after a context was made. */
void wfs_cuda_watch_exit(void);
/* False if the process is ending, and the driver may not be called. */
bool wfs_cuda_background_begin(wfs_cuda_background *background);
void wfs_cuda_background_clear(wfs_cuda_background *background);

/* 0 for success; else ENOMEM, ENOTSUP or EIO, with a message that says what was being done. */
int wfs_cuda_check(const wfs_cuda *cu, CUresult result, const char *doing, wfs_error *error);
#define WFS_CUDA_TRY(cu, doing, call) WFS_TRY(wfs_cuda_check((cu), (cu)->call, (doing), error))

/* Gives the scope's GPU that ACCESS to whole virtual-memory mappings. */
int wfs_cuda_allow(const wfs_cuda_scope *scope, uint64_t address, uint64_t size,
                   CUmemAccess_flags access, wfs_error *error);
/* Frees SIZE reserved addresses, of which the first are MAPPED. */
void wfs_cuda_unmap(const wfs_cuda *cu, uint64_t address, uint64_t mapped, uint64_t size);
