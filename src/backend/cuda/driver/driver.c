#include "backend/cuda/driver/driver.h"

#include <dlfcn.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"

/* Seconds for which the end of the process waits for calls in the background. */
#define EXIT_PATIENCE 1

/* Written once. The driver is a thing of the whole process, and is never unloaded. */
static struct {
    pthread_once_t once;
    wfs_cuda table;
    wfs_error error;
} driver = {.once = PTHREAD_ONCE_INIT};

static const char *describe(const wfs_cuda *cu, CUresult result)
{
    const char *text = NULL;
    return cu->GetErrorString(result, &text) == CUDA_SUCCESS && text ? text : "unknown error";
}

static void load_once(void)
{
    static const struct {
        const char *symbol;
        size_t offset;
    } functions[] = {
#define ENTRY(member, symbol, parameters) {symbol, offsetof(wfs_cuda, member)},
        WFS_CUDA_FUNCTIONS(ENTRY)};

    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        wfs_error_set(&driver.error, ENODEV, "no GPU: the NVIDIA driver is not installed (%s)",
                      dlerror());
        return;
    }
    for (size_t i = 0; i < sizeof(functions) / sizeof(functions[0]); i++) {
        void *function = dlsym(library, functions[i].symbol);
        if (!function) {
            wfs_error_set(&driver.error, ENODEV, "no GPU: the NVIDIA driver is too old to have %s",
                          functions[i].symbol);
            return;
        }
        memcpy((char *)&driver.table + functions[i].offset, &function, sizeof(function));
    }
    driver.table.CtxGetId = dlsym(library, "cuCtxGetId");
    CUresult result = driver.table.Init(0);
    if (result != CUDA_SUCCESS)
        wfs_error_set(&driver.error, ENODEV, "no GPU: the NVIDIA driver says: %s",
                      describe(&driver.table, result));
}

int wfs_cuda_load(const wfs_cuda **cu, wfs_error *error)
{
    pthread_once(&driver.once, load_once);
    *cu = &driver.table;
    return driver.error.code ? wfs_fail_with(error, &driver.error) : 0;
}

int wfs_cuda_check(const wfs_cuda *cu, CUresult result, const char *doing, wfs_error *error)
{
    if (result == CUDA_SUCCESS)
        return 0;
    int code = EIO;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        code = ENOMEM;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        code = ENOTSUP;
    return wfs_fail(error, code, "CUDA failed while %s: %s (error %d)", doing, describe(cu, result),
                    (int)result);
}

int wfs_cuda_find(const wfs_cuda *cu, const wfs_device *device, CUdevice *found, wfs_error *error)
{
    int count;
    WFS_CUDA_TRY(cu, "counting GPUs", DeviceGetCount(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUuuid uuid;
        WFS_CUDA_TRY(cu, "listing GPUs", DeviceGet(found, ordinal));
        WFS_CUDA_TRY(cu, "listing GPUs", DeviceGetUuid(&uuid, *found));
        if (memcmp(uuid.bytes, device->uuid, sizeof(uuid.bytes)) == 0)
            return 0;
    }
    return wfs_fail(error, ENODEV, "no GPU has the UUID %s; check CUDA_VISIBLE_DEVICES",
                    wfs_device_name(device).text);
}

int wfs_cuda_name(const wfs_cuda *cu, CUdevice handle, wfs_device *device, wfs_error *error)
{
    CUuuid uuid;
    WFS_CUDA_TRY(cu, "naming a GPU", DeviceGetUuid(&uuid, handle));
    *device = (wfs_device){.type = WFS_DEVICE_CUDA};
    memcpy(device->uuid, uuid.bytes, sizeof(device->uuid));
    return 0;
}

int wfs_cuda_owner(const wfs_cuda *cu, uint64_t address, CUdevice *owner, wfs_error *error)
{
    unsigned type = 0;
    int ordinal;
    if (cu->PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != CUDA_SUCCESS ||
        type != CU_MEMORYTYPE_DEVICE ||
        cu->PointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) !=
            CUDA_SUCCESS)
        return wfs_fail(error, EINVAL, "the destination %p is not GPU memory",
                        wfs_pointer(address));
    return wfs_cuda_check(cu, cu->DeviceGet(owner, ordinal), "finding the destination's GPU",
                          error);
}

int wfs_cuda_enter(wfs_cuda_scope *scope, CUdevice device, wfs_error *error)
{
    const wfs_cuda *cu;
    CUcontext context;
    *scope = (wfs_cuda_scope){0};
    WFS_TRY(wfs_cuda_load(&cu, error));
    CUresult result = cu->PrimaryRetain(&context, device);
    if (result == CUDA_ERROR_DEVICE_UNAVAILABLE || result == CUDA_ERROR_INVALID_DEVICE)
        return wfs_fail(error, ENOTSUP, "the GPU is in exclusive use by another process");
    WFS_TRY(wfs_cuda_check(cu, result, "making a context", error));
    result = cu->CtxPush(context);
    if (result != CUDA_SUCCESS) {
        cu->PrimaryRelease(device);
        return wfs_cuda_check(cu, result, "entering the context", error);
    }
    *scope = (wfs_cuda_scope){cu, device, context, CU_STREAM_CAPTURE_MODE_RELAXED};
    cu->ExchangeCaptureMode(&scope->capture_mode);
    return 0;
}

void wfs_cuda_leave(wfs_cuda_scope *scope)
{
    scope->cu->ExchangeCaptureMode(&scope->capture_mode);
    scope->cu->CtxPop(&scope->context);
    *scope = (wfs_cuda_scope){0};
}

void wfs_cuda_scope_clear(wfs_cuda_scope *scope)
{
    wfs_cuda_scope left = *scope;
    if (!left.cu)
        return;
    wfs_cuda_leave(scope);
    left.cu->PrimaryRelease(left.device);
}

wfs_cuda_visit wfs_cuda_visit_begin(const wfs_cuda *cu, CUcontext context)
{
    return (wfs_cuda_visit){cu->CtxPush(context) == CUDA_SUCCESS ? cu : NULL};
}

void wfs_cuda_visit_clear(wfs_cuda_visit *visit)
{
    CUcontext context;
    if (visit->cu)
        visit->cu->CtxPop(&context);
    visit->cu = NULL;
}

static struct {
    pthread_once_t watched;
    pid_t process;
    atomic_bool has_begun;
    atomic_size_t callers;
} ending = {.watched = PTHREAD_ONCE_INIT};

static void at_exit(void)
{
    ending.has_begun = true;
    double deadline = wfs_now() + EXIT_PATIENCE;
    while (ending.process == getpid() && ending.callers && wfs_now() < deadline)
        wfs_sleep(1e-4);
}

/* After the driver's own handlers, and so to run before them. */
static void watch_exit(void)
{
    ending.process = getpid();
    atexit(at_exit);
}

void wfs_cuda_watch_exit(void)
{
    pthread_once(&ending.watched, watch_exit);
}

bool wfs_cuda_background_begin(wfs_cuda_background *background)
{
    background->has_begun = true;
    ending.callers++;
    return !ending.has_begun;
}

void wfs_cuda_background_clear(wfs_cuda_background *background)
{
    if (background->has_begun)
        ending.callers--;
    background->has_begun = false;
}

unsigned long long wfs_cuda_context_id(const wfs_cuda *cu)
{
    CUcontext context = NULL;
    unsigned long long id = 0;
    if (cu->CtxGetId && cu->CtxGetCurrent(&context) == CUDA_SUCCESS && context)
        cu->CtxGetId(context, &id);
    return id;
}

int wfs_cuda_allow(const wfs_cuda_scope *scope, uint64_t address, uint64_t size,
                   CUmemAccess_flags access, wfs_error *error)
{
    CUmemAccessDesc rights = {{CU_MEM_LOCATION_TYPE_DEVICE, scope->device}, access};
    WFS_CUDA_TRY(scope->cu, "mapping a resident copy", MemSetAccess(address, size, &rights, 1));
    return 0;
}

void wfs_cuda_unmap(const wfs_cuda *cu, uint64_t address, uint64_t mapped, uint64_t size)
{
    if (mapped)
        cu->MemUnmap(address, mapped);
    cu->MemAddressFree(address, size);
}
