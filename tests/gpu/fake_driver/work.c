/* Streams, events, and the copies and kernels that wait in them until somebody asks. */
#include <errno.h>
#include <string.h>

#include "backend/cuda/upload/copy_kernel.h"
#include "fake.h"

/* What a stream, an event and a module have in common: they die with their context. */
typedef struct owned {
    CUcontext context;
    unsigned generation;
} owned;

/* The work of one stream up to a moment. Stream 0 is the default one. */
typedef struct mark {
    uint64_t stream;
    uint64_t serial;
} mark;

#define EVERY_STREAM UINT64_MAX
#define THREADS_STREAM (UINT64_MAX - 1) /* one for all threads */

struct CUstream_st {
    owned owner;
    uint64_t id;
    bool is_capturing;
};

struct CUevent_st {
    owned owner;
    mark recorded;
};

struct CUmod_st {
    owned owner;
    bool unpacks;
    bool is_ptx;
};

/* The kernels of a module of PTX. */
static char spin, release;

typedef struct work {
    struct work *next;
    CUcontext context;
    mark place;
    CUdeviceptr to;
    const char *from;        /* NULL to set every byte to `value` */
    CUdeviceptr from_device; /* in place of `from`, unless it is 0 */
    size_t length;
    unsigned char value;
    bool pinned;
    size_t job_count; /* of an unpacking, which has only its launch besides */
    wfs_unpack_launch launch;
} work;

static void *owned_new(size_t size)
{
    owned *made = calloc(1, size);
    if (!made)
        abort();
    *made = (owned){current_context(), current_context()->generation};
    return made;
}

static CUresult check_owned(const void *object, const char *function)
{
    const owned *owner = object;
    if (!owner || owner->generation != owner->context->generation)
        return violation(function, "the handle is null, or its context is gone");
    return CUDA_SUCCESS;
}

static CUresult owned_free(void *object, const char *function)
{
    CUresult result = check_owned(object, function);
    free(object);
    return result;
}

static bool is_made(CUstream stream)
{
    return stream && stream != CU_STREAM_PER_THREAD;
}

static CUresult mark_now(CUstream stream, mark *now, const char *function)
{
    *now = (mark){stream == CU_STREAM_PER_THREAD ? THREADS_STREAM : 0, ++driver.serial};
    if (!is_made(stream))
        return CUDA_SUCCESS;
    TRY(check_owned(stream, function));
    now->stream = stream->id;
    return stream->is_capturing ? violation(function, "this would enter a graph") : CUDA_SUCCESS;
}

/* The part of device memory at ADDRESS that lies in one region, cut to *LENGTH. */
static const region *device_part(CUdeviceptr address, size_t *length)
{
    const region *r = region_holding(ON_DEVICE, address, 1);
    if (r && *length > r->base + r->size - address)
        *length = r->base + r->size - address;
    return r;
}

/* Only virtual-memory mappings that adjoin may be crossed. */
static bool is_device_range(CUdeviceptr address, size_t length)
{
    if (region_holding(ON_DEVICE, address, length))
        return true;
    for (size_t done = 0, part; done < length; done += part) {
        part = length - done;
        const region *r = device_part(address + done, &part);
        if (!r || r->kind != MAPPED)
            return false;
    }
    return true;
}

static CUresult fault(void)
{
    driver.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}

static CUresult perform(const work *job)
{
    if (job->job_count)
        return unpack_run(&job->launch, job->job_count);
    WFS_AUTOFREE char *read = job->from_device ? malloc(job->length) : NULL;
    if (read) {
        TRY(device_read(read, job->from_device, job->length));
        return device_write(job->to, read, job->length);
    }
    char pattern[16384];
    memset(pattern, job->value, sizeof(pattern));
    for (size_t done = 0; done < job->length;) {
        size_t part = job->length - done;
        if (!job->from && part > sizeof(pattern))
            part = sizeof(pattern);
        const region *r = device_part(job->to + done, &part);
        if (!r || r->access != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
            return fault();
        ssize_t written = pwrite(r->fd, job->from ? job->from + done : pattern, part,
                                 (off_t)(job->to + done - r->base));
        /* Pinned pages outlive the truncation of their file, so that is no error. */
        if (written < 0)
            return errno == EFAULT && job->pinned ? CUDA_SUCCESS : fault();
        done += (size_t)written;
    }
    return CUDA_SUCCESS;
}

CUresult device_write(CUdeviceptr to, const void *from, size_t length)
{
    return is_device_range(to, length) ? perform(&(work){.to = to, .from = from, .length = length})
                                       : VIOLATION("the destination is not inside one allocation");
}

CUresult device_read(void *to, CUdeviceptr from, size_t length)
{
    if (!is_device_range(from, length))
        return VIOLATION("the source is not inside one allocation");
    for (size_t done = 0; done < length;) {
        size_t part = length - done;
        const region *r = device_part(from + done, &part);
        if (r->access == CU_MEM_ACCESS_FLAGS_PROT_NONE)
            return VIOLATION("the mapping was given no access");
        ssize_t got = pread(r->fd, (char *)to + done, part, (off_t)(from + done - r->base));
        if (got <= 0)
            return VIOLATION("the destination cannot be written");
        done += (size_t)got;
    }
    return CUDA_SUCCESS;
}

static work **first_before(mark until)
{
    for (work **link = &driver.queue; *link; link = &(*link)->next)
        if ((until.stream == EVERY_STREAM || (*link)->place.stream == until.stream) &&
            (*link)->place.serial <= until.serial)
            return link;
    return NULL;
}

/* Runs one job, if there is one before UNTIL, and then says CUDA_ERROR_NOT_READY. */
static CUresult advance(mark until)
{
    TRY(driver.sticky);
    if (!first_before(until))
        return CUDA_SUCCESS;
    pthread_mutex_unlock(&driver.lock);
    CUresult injected = inject("transfer");
    pthread_mutex_lock(&driver.lock);
    if (injected != CUDA_SUCCESS)
        driver.sticky = injected;
    TRY(driver.sticky);
    work **link = first_before(until);
    if (link) {
        WFS_AUTOFREE work *job = *link;
        *link = job->next;
        TRY(perform(job));
    }
    return CUDA_ERROR_NOT_READY;
}

static CUresult finish(mark until)
{
    CUresult result;
    while ((result = advance(until)) == CUDA_ERROR_NOT_READY)
        continue;
    return result;
}

CUresult work_finish(void)
{
    return finish((mark){EVERY_STREAM, driver.serial});
}

static CUresult enqueue(work job, CUstream stream, const char *function)
{
    job.context = current_context();
    TRY(mark_now(stream, &job.place, function));
    if (is_made(stream) && stream->owner.context != job.context)
        return violation(function, "the stream belongs to another context");
    if (!is_device_range(job.to, job.length))
        return violation(function, "the destination is not inside one allocation");
    work **link = &driver.queue;
    while (*link)
        link = &(*link)->next;
    if (!(*link = malloc(sizeof(job))))
        abort();
    **link = job;
    return CUDA_SUCCESS;
}

/* A graph is never launched, so nothing is kept of what it captures. */
CUresult work_copy(CUdeviceptr to, const void *from, size_t length, CUstream stream)
{
    if (is_made(stream) && stream->is_capturing)
        return CUDA_SUCCESS;
    if (!is_device_range(to, length))
        return CUDA_ERROR_INVALID_VALUE;
    mark now;
    TRY(enqueue((work){.to = to, .from = from, .length = length}, stream, __func__));
    TRY(mark_now(stream, &now, __func__));
    return finish(now);
}

CUresult cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode mode)
{
    ENTER(true);
    hStream->is_capturing = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    ENTER(true);
    hStream->is_capturing = false;
    *phGraph = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    ENTER(true);
    *captureStatus = is_made(hStream) && hStream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                               : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

static bool overlaps(uintptr_t a, size_t a_size, uintptr_t b, size_t b_size)
{
    return a < b + b_size && b < a + a_size;
}

bool work_touches(uintptr_t base, size_t size)
{
    for (const work *job = driver.queue; job && !driver.sticky; job = job->next)
        if (overlaps(job->to, job->length, base, size) ||
            (job->from_device && overlaps(job->from_device, job->length, base, size)) ||
            (job->from && overlaps((uintptr_t)job->from, job->length, base, size)))
            return true;
    return false;
}

void work_drop(CUcontext context)
{
    for (work **link = &driver.queue; *link;) {
        work *job = *link;
        if (job->context == context) {
            *link = job->next;
            free(job);
        } else {
            link = &job->next;
        }
    }
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    ENTER(true);
    *phStream = owned_new(sizeof(**phStream));
    (*phStream)->id = ++driver.serial;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream hStream)
{
    ENTER(false);
    return owned_free(hStream, __func__);
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    ENTER(!hStream);
    mark now;
    TRY(mark_now(hStream, &now, __func__));
    return finish(now);
}

CUresult cuCtxSynchronize(void)
{
    ENTER(true);
    while (current_context()->is_spinning) {
        pthread_mutex_unlock(&driver.lock);
        usleep(1000);
        pthread_mutex_lock(&driver.lock);
    }
    return work_finish();
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    ENTER(true);
    *phEvent = owned_new(sizeof(**phEvent));
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent hEvent)
{
    ENTER(false);
    return owned_free(hEvent, __func__);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    ENTER(true);
    TRY(check_owned(hEvent, __func__));
    if (is_made(hStream) && hStream->owner.context != hEvent->owner.context)
        return VIOLATION("the event and the stream belong to different contexts");
    return mark_now(hStream, &hEvent->recorded, __func__);
}

CUresult cuEventQuery(CUevent hEvent)
{
    ENTER(false);
    TRY(check_owned(hEvent, __func__));
    return advance(hEvent->recorded);
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    ENTER(false);
    TRY(check_owned(hEvent, __func__));
    return finish(hEvent->recorded);
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                              CUstream hStream)
{
    ENTER(true);
    bool is_excused = driver.has_refused_pinning || driver.stuck_destructions;
    if (!region_holding(ON_HOST, (uintptr_t)srcHost, ByteCount) &&
        (!is_excused || region_overlapping(ON_HOST, (uintptr_t)srcHost, ByteCount)))
        return VIOLATION("the source is not inside one pinned or registered range");
    work job = {.to = dstDevice, .from = srcHost, .length = ByteCount, .pinned = true};
    return enqueue(job, hStream, __func__);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                              CUstream hStream)
{
    ENTER(true);
    work job = {.to = dstDevice, .from_device = srcDevice, .length = ByteCount};
    return enqueue(job, hStream, __func__);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
    ENTER(true);
    return enqueue((work){.to = dstDevice, .length = N, .value = uc}, hStream, __func__);
}

CUresult cuMemcpyDtoH_v2(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
    ENTER(true);
    TRY(finish((mark){0, driver.serial}));
    return device_read(dstHost, srcDevice, ByteCount);
}

/* Into pageable memory, so it returns with the bytes. */
CUresult cuMemcpyDtoHAsync_v2(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                              CUstream hStream)
{
    ENTER(true);
    mark now;
    TRY(mark_now(hStream, &now, __func__));
    TRY(finish(now));
    return device_read(dstHost, srcDevice, ByteCount);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER(true);
    static const uint32_t fatbin_magic = 0xBA55ED50;
    TRY(spare_launches(__func__));
    bool is_ptx = strncmp(image, ".version", strlen(".version")) == 0;
    if (!is_ptx &&
        (memcmp(image, &fatbin_magic, sizeof(fatbin_magic)) != 0 || (uintptr_t)image % 8))
        return VIOLATION("the image is not an aligned fat binary");
    *module = owned_new(sizeof(**module));
    (*module)->is_ptx = is_ptx;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    ENTER(false);
    return owned_free(hmod, __func__);
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    ENTER(true);
    TRY(check_owned(hmod, __func__));
    if (hmod->is_ptx) {
        *hfunc = (CUfunction)(strcmp(name, "spin") == 0 ? &spin : &release);
        return CUDA_SUCCESS;
    }
    *hfunc = (CUfunction)hmod;
    hmod->unpacks = strcmp(name, WFS_UNPACK_NAME) == 0;
    return hmod->unpacks || strcmp(name, WFS_KERNEL_NAME) == 0 ? CUDA_SUCCESS
                                                               : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra)
{
    ENTER(true);
    if (f == (CUfunction)&spin || f == (CUfunction)&release) {
        current_context()->is_spinning = f == (CUfunction)&spin;
        return CUDA_SUCCESS;
    }
    TRY(check_owned(f, __func__));
    if (((CUmodule)f)->owner.context != current_context())
        return VIOLATION("the kernel belongs to another context");
    bool unpacks = ((CUmodule)f)->unpacks;
    if (!gridDimX || blockDimX != (unpacks ? WFS_UNPACK_THREADS : WFS_KERNEL_THREADS) ||
        gridDimY * gridDimZ * blockDimY * blockDimZ != 1 || !kernelParams || extra ||
        (unpacks && gridDimX > WFS_UNPACK_JOBS))
        return VIOLATION("this is not the shape of that kernel's launch");
    if (unpacks) {
        const wfs_unpack_launch *launch = kernelParams[0];
        return enqueue((work){.to = launch->damage,
                              .length = sizeof(uint64_t),
                              .job_count = gridDimX,
                              .launch = *launch},
                       hStream, __func__);
    }
    uintptr_t from = *(CUdeviceptr *)kernelParams[1];
    work job = {.to = *(CUdeviceptr *)kernelParams[0], .length = *(uint64_t *)kernelParams[2]};
    const region *source = region_holding(PINNED | ALIAS, from, job.length);
    if (!source && !setting("WFS_FAKE_PAGEABLE", 0))
        return VIOLATION("the source is not a device address of one pinned or registered range");
    job.pinned = source != NULL;
    job.from =
        (char *)(source && source->kind == ALIAS ? source->partner + from - source->base : from);
    return enqueue(job, hStream, __func__);
}
