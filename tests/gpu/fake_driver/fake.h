/* A fake libcuda: GPUs whose memory is memfds, and which are stricter than real ones.
 *
 * Device addresses cannot be dereferenced, and queued work runs only when somebody waits for it.
 * Misuse that a real driver would let pass is a violation: it is printed, appended to the file
 * `violations` in the control directory, and refused. It has no clock, so it yields no figure.
 *
 * WFS_FAKE_GPUS      how many GPUs there are (1); CUDA_VISIBLE_DEVICES selects by number
 * WFS_FAKE_MEMORY    the bytes of each (4 GiB)
 * WFS_FAKE_MACHINE   a word; processes that share it share their GPUs' free memory
 * WFS_FAKE_PAGEABLE  1 if the GPUs use the host's page tables
 * WFS_FAKE_INTEGRATED  1 if they share the host's memory, which the page cache seems to fill
 * WFS_FAKE_CONTROL   the control directory; see faults.c
 *
 * A copy from pageable memory is a violation too, unless its function came from cuGetProcAddress,
 * as those of a stock program's runtime do.
 *
 * A module of PTX has the kernels `spin`, which runs until `release` is launched. A call that a
 * real driver would keep waiting meanwhile, with other threads' launches held up, is a violation.
 */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
/* Newer headers hide these versions behind macros, and older ones lack the first. */
#undef cuEventElapsedTime
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags);
CUresult cuCtxCreate_v2(CUcontext *pctx, unsigned flags, CUdevice dev);
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev);
CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd);
#pragma GCC visibility pop

#include <stdint.h>
#include <sys/types.h>

#include "backend/cuda/unpack/unpack_kernel.h"
#include "base/cleanup.h"

#define MAX_GPUS 4
#define GRANULE ((size_t)2 << 20)

struct CUctx_st {
    int gpu; /* the machine's number for it, whatever CUDA_VISIBLE_DEVICES says */
    int ordinal;
    int references;
    bool is_spinning;
    struct CUctx_st *next; /* of those that cuCtxCreate has made */
    int memory;            /* the descriptor of what the context itself takes */
    unsigned generation;   /* tells what was made before the last release */
};

/* Each is a bit, so that a search can name several. */
enum kind {
    ALLOCATED = 1,
    POOLED = 2,
    OPENED = 4,
    MAPPED = 8,
    RESERVED = 16,
    PINNED = 32,
    REGISTERED = 64,
    ALIAS = 128, /* the device address of a registered range */
    ON_DEVICE = ALLOCATED | POOLED | OPENED | MAPPED,
    ON_HOST = PINNED | REGISTERED,
};

typedef struct region {
    struct region *next;
    enum kind kind;
    uintptr_t base;
    size_t size;
    CUcontext context;
    int fd; /* of device memory, else -1 */
    CUmemAccess_flags access;
    uintptr_t partner; /* a registered range's alias, and the reverse */
    unsigned opens;
} region;

/* A driver is global to its process, and so is this. */
extern struct driver {
    pthread_mutex_t lock;
    pid_t owner; /* the process that called cuInit */
    _Atomic CUresult sticky;
    atomic_bool has_refused_pinning; /* which excuses a copy from pageable memory */
    bool was_reset;                  /* which excuses unregistering what went with that */
    int count;
    CUcontext created;
    int stuck_destructions; /* of contexts, which wait for a kernel and hold up allocations */
    struct CUctx_st contexts[MAX_GPUS];
    region *regions;
    struct work *queue;
    uint64_t serial;
} driver;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult result_ = (call);                                                                 \
        if (result_ != CUDA_SUCCESS)                                                               \
            return result_;                                                                        \
    } while (0)

/* Opens an entry point: checks the process's state, injects faults, and takes the lock. */
#define ENTER(needs_context)                                                                       \
    TRY(admit(__func__, (needs_context)));                                                         \
    WFS_LOCK(&driver.lock)

/* device.c */
CUresult admit(const char *function, bool needs_context);
CUcontext current_context(void);
CUresult spare_captures(const char *function);
/* For calls that wait for all of the context's work; and for those that allocate. */
CUresult spare_launches(const char *function);
CUresult check_allocation(const char *function);
long long setting(const char *name, long long fallback);

/* faults.c */
CUresult inject(const char *point);
CUresult violation(const char *function, const char *what);
#define VIOLATION(what) violation(__func__, (what))

/* region.c; all under the lock */
region *region_add(enum kind kind, uintptr_t base, size_t size, int fd);
region *region_overlapping(unsigned kinds, uintptr_t base, size_t size);
region *region_holding(unsigned kinds, uintptr_t base, size_t size);
region *region_at(unsigned kinds, uintptr_t base);
CUresult region_remove(region *gone, const char *function);
void regions_drop(CUcontext context);
uintptr_t reserve_addresses(size_t size, size_t alignment);

/* storage.c */
CUresult storage_new(int gpu, size_t size, int *fd);
bool storage_is_of(int fd, int gpu);
size_t storage_total(void);
size_t storage_free(int gpu);

/* work.c; under the lock */
bool work_touches(uintptr_t base, size_t size);
CUresult work_finish(void);
/* From any host memory. */
CUresult work_copy(CUdeviceptr to, const void *from, size_t length, CUstream stream);
void work_drop(CUcontext context);
CUresult device_read(void *to, CUdeviceptr from, size_t length);
CUresult device_write(CUdeviceptr to, const void *from, size_t length);

/* unpack.c; under the lock */
CUresult unpack_run(const wfs_unpack_launch *launch, size_t count);
