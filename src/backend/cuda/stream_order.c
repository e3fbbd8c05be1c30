/* Standing in for a caller's own copy: whether that is safe, and its place on the stream. */
#include <sched.h>

#include "backend/cuda/driver/driver.h"
#include "backend/cuda/gpu.h"
#include "base/clock.h"
#include "base/size.h"

/* The stream's earlier work may be waiting for the caller, and the driver's copy might have
 * returned without it. So we wait only for so many seconds, and for the copy's time at so slow a
 * rate. */
#define MIN_PATIENCE 1e-3
#define PATIENT_RATE 1e9

#define decline(error, reason) wfs_fail((error), ENOTSUP, reason)

int wfs_gpu_check_pageable(uint64_t address, wfs_error *error)
{
    const wfs_cuda *cu;
    unsigned type = 0;
    WFS_TRY(wfs_cuda_load(&cu, error));
    if (cu->PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != CUDA_SUCCESS)
        return 0;
    return type == CU_MEMORYTYPE_HOST
               ? decline(error, "the source is pinned, and needs no help")
               : wfs_fail(error, EINVAL, "the source %p is GPU memory", wfs_pointer(address));
}

static int locate(const wfs_cuda *cu, uint64_t to, uint64_t length, CUdevice *device,
                  wfs_error *error)
{
    WFS_TRY(wfs_cuda_owner(cu, to, device, error));
    unsigned is_managed = 0;
    CUdeviceptr base;
    size_t size;
    if (cu->PointerGetAttribute(&is_managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, to) || is_managed)
        return decline(error, "the destination is managed memory");
    if (cu->PointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, to) ||
        cu->PointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, to) ||
        !wfs_within(to - base, length, size))
        return decline(error, "the copy passes the end of its destination");
    return 0;
}

/* Without making the primary context, if the program has only others. */
static int enter_callers(const wfs_cuda *cu, CUdevice device, wfs_cuda_scope *scope,
                         wfs_error *error)
{
    CUcontext current = NULL;
    unsigned flags;
    int is_active = 0;
    cu->CtxGetCurrent(&current);
    cu->PrimaryGetState(device, &flags, &is_active);
    if (is_active)
        WFS_TRY(wfs_cuda_enter(scope, device, error));
    return is_active && scope->context == current
               ? 0
               : decline(error, "the current context is not the destination's primary one");
}

/* An event, since as work of the stream it also follows what the legacy stream orders it after. */
static int await_stream(const wfs_cuda *cu, CUstream stream, double patience, wfs_error *error)
{
    CUstreamCaptureStatus capture;
    if (cu->StreamIsCapturing(stream, &capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return decline(error, "a graph was being captured");
    CUevent event;
    WFS_CUDA_TRY(cu, "making an event", EventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CUresult result = cu->EventRecord(event, stream);
    double deadline = wfs_now() + patience;
    if (result == CUDA_SUCCESS)
        while ((result = cu->EventQuery(event)) == CUDA_ERROR_NOT_READY && wfs_now() < deadline)
            sched_yield();
    cu->EventDestroy(event);
    return result == CUDA_ERROR_NOT_READY ? decline(error, "the stream was busy")
                                          : wfs_cuda_check(cu, result, "awaiting a stream", error);
}

int wfs_gpu_await_stream(uint64_t to, uint64_t length, void *stream, wfs_device *device,
                         wfs_error *error)
{
    const wfs_cuda *cu;
    CUdevice owner = 0;
    WFS_TRY(wfs_cuda_load(&cu, error));
    if (!cu->CtxGetId)
        return decline(error, "the driver is older than CUDA 12, and does not tell of a reset");
    WFS_TRY(locate(cu, to, length, &owner, error));
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(enter_callers(cu, owner, &scope, error));
    WFS_TRY(await_stream(cu, stream, MIN_PATIENCE + (double)length / PATIENT_RATE, error));
    return wfs_cuda_name(cu, owner, device, error);
}
