/* Initialisation, devices and their contexts. */
#include <stdio.h>
#include <string.h>

#include "fake.h"

#define STACK_DEPTH 16

struct driver driver = {.lock = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

long long setting(const char *name, long long fallback)
{
    const char *value = getenv(name);
    return value && *value ? strtoll(value, NULL, 10) : fallback;
}

CUcontext current_context(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUresult admit(const char *function, bool needs_context)
{
    if (driver.owner != getpid())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs_context) {
        WFS_LOCK(&driver.lock);
        if (!current_context() || !current_context()->references) {
            violation(function, "no context is current");
            return CUDA_ERROR_INVALID_CONTEXT;
        }
        TRY(driver.sticky);
    }
    return inject(function);
}

CUresult cuInit(unsigned Flags)
{
    TRY(inject(__func__));
    WFS_LOCK(&driver.lock);
    if (driver.owner)
        return driver.owner == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    long long gpus = setting("WFS_FAKE_GPUS", 1);
    for (const char *c = visible ? visible : "0123"; *c && driver.count < MAX_GPUS; c++)
        if (*c >= '0' && *c - '0' < gpus)
            driver.contexts[driver.count++].gpu = *c - '0';
    for (int i = 0; i < driver.count; i++)
        driver.contexts[i].ordinal = i;
    if (!driver.count)
        return CUDA_ERROR_NO_DEVICE;
    driver.owner = getpid();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    switch (error) {
    case CUDA_ERROR_INVALID_VALUE:
        *pStr = "invalid argument";
        break;
    case CUDA_ERROR_OUT_OF_MEMORY:
        *pStr = "out of memory";
        break;
    case CUDA_ERROR_NO_DEVICE:
        *pStr = "no CUDA-capable device is detected";
        break;
    case CUDA_ERROR_ILLEGAL_ADDRESS:
        *pStr = "an illegal memory access was encountered";
        break;
    case CUDA_ERROR_NOT_SUPPORTED:
        *pStr = "operation not supported";
        break;
    default:
        *pStr = "an error of the fake driver";
    }
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device)
{
    return device >= 0 && device < driver.count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(false);
    *count = driver.count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(false);
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    ENTER(false);
    TRY(check_device(dev));
    for (int i = 0; i < 16; i++)
        uuid->bytes[i] = (char)(0x11 * i + driver.contexts[dev].gpu);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    ENTER(false);
    snprintf(name, (size_t)len, "Fake GPU");
    return check_device(dev);
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev)
{
    ENTER(false);
    TRY(check_device(dev));
    snprintf(pciBusId, (size_t)len, "0000:F%X:00.0", (unsigned)driver.contexts[dev].gpu);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    ENTER(false);
    switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
        *pi = (int)setting("WFS_FAKE_PAGEABLE", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        *pi = (int)setting("WFS_FAKE_INTEGRATED", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *pi = 1;
        break;
    default:
        *pi = 0;
    }
    return check_device(dev);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    ENTER(false);
    TRY(check_device(dev));
    CUcontext context = &driver.contexts[dev];
    if (!context->references)
        TRY(storage_new(context->gpu, GRANULE, &context->memory));
    context->references++;
    *pctx = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev)
{
    ENTER(false);
    TRY(check_device(dev));
    CUcontext context = &driver.contexts[dev];
    if (!context->references)
        return VIOLATION("the context is not retained");
    if (--context->references == 0) {
        work_drop(context);
        regions_drop(context);
        close(context->memory);
        context->generation++;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice dev)
{
    ENTER(false);
    TRY(check_device(dev));
    work_drop(&driver.contexts[dev]);
    regions_drop(&driver.contexts[dev]);
    driver.contexts[dev].generation++;
    driver.was_reset = true;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    ENTER(false);
    TRY(check_device(dev));
    *flags = 0;
    *active = driver.contexts[dev].references > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *pctx, unsigned flags, CUdevice dev)
{
    ENTER(false);
    TRY(spare_captures(__func__));
    TRY(check_device(dev));
    int memory;
    TRY(storage_new(driver.contexts[dev].gpu, GRANULE, &memory));
    if (!(*pctx = malloc(sizeof(**pctx))) || depth == STACK_DEPTH)
        abort();
    **pctx = (struct CUctx_st){.gpu = driver.contexts[dev].gpu,
                               .ordinal = dev,
                               .references = 1,
                               .next = driver.created,
                               .memory = memory};
    stack[depth++] = driver.created = *pctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
    ENTER(true);
    bool is_primary = current_context() == &driver.contexts[current_context()->ordinal];
    return is_primary ? VIOLATION("the primary context's limits are the program's") : CUDA_SUCCESS;
}

/* It waits for the primary context's kernels too, but lets other threads launch. */
CUresult cuCtxDestroy_v2(CUcontext ctx)
{
    ENTER(false);
    TRY(spare_captures(__func__));
    if (!ctx->references || ctx == &driver.contexts[ctx->ordinal])
        return VIOLATION("the context is a primary one, or is gone");
    driver.stuck_destructions++;
    while (driver.contexts[ctx->ordinal].is_spinning) {
        pthread_mutex_unlock(&driver.lock);
        usleep(1000);
        pthread_mutex_lock(&driver.lock);
    }
    driver.stuck_destructions--;
    bool is_in_use = false;
    for (const region *r = driver.regions; r; r = r->next)
        is_in_use |= r->context == ctx;
    work_drop(ctx);
    regions_drop(ctx);
    close(ctx->memory);
    ctx->references = 0;
    ctx->generation++;
    return is_in_use ? VIOLATION("the context still has memory or registrations") : CUDA_SUCCESS;
}

CUresult spare_launches(const char *function)
{
    if (!current_context()->is_spinning)
        return CUDA_SUCCESS;
    return violation(function, "this would wait for a kernel, and hold up the launch that ends it");
}

CUresult check_allocation(const char *function)
{
    if (!driver.stuck_destructions)
        return CUDA_SUCCESS;
    return violation(function, "this would wait for a context to end, which waits for a kernel");
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId)
{
    ENTER(false);
    *ctxId = (unsigned long long)ctx->generation * MAX_GPUS + (unsigned)ctx->gpu + 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext ctx)
{
    ENTER(false);
    if (!ctx || !ctx->references || depth == STACK_DEPTH)
        return VIOLATION("the context is not retained, or is pushed more often than popped");
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult spare_captures(const char *function)
{
    if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_SUCCESS;
    return violation(function, "this would spoil a graph that another thread is capturing");
}

CUresult cuCtxPopCurrent_v2(CUcontext *pctx)
{
    ENTER(false);
    if (!depth)
        return VIOLATION("no context is current");
    if (pctx)
        *pctx = current_context();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    ENTER(false);
    depth -= depth > 0;
    if (ctx)
        stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    ENTER(false);
    *pctx = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    ENTER(true);
    *device = current_context()->ordinal;
    return CUDA_SUCCESS;
}
