/* Torch copies a storage on one stream, and then lets any stream use the new address, though the
 * program has ordered nothing after that copy. So a copy from a resident one is waited for. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "first_write.h"

#define ALLOCATOR "/libc10_cuda.so"
#define DRIVER "libcuda.so.1"
#define NOT_FOUND 500 /* in CUDA's runtime as in its driver */
#define MOST_RANGES 256

/* Where the resident copies lie. Only the package writes the ranges (_cow/holdings.py). */
WFS_EXPORTED struct {
    _Atomic uint64_t waits; /* by which it checks that torch's copies come this way */
    _Atomic uint64_t count; /* of the ranges that were ever used */
    struct {
        _Atomic uint64_t start;
        _Atomic uint64_t size; /* 0 for none */
    } ranges[MOST_RANGES];
} wfs_shared;

static int (*real_copy)(void *, const void *, size_t, int);
static int (*real_copy_on_stream)(void *, const void *, size_t, int, void *);

static bool is_shared(const void *address)
{
    for (uint64_t i = 0; i < wfs_shared.count; i++) {
        uint64_t size = wfs_shared.ranges[i].size;
        if ((uintptr_t)address - wfs_shared.ranges[i].start < size)
            return true;
    }
    return false;
}

/* Follows a copy that gave RESULT. It asks the driver, since a process may have two runtimes. */
static int await_if_shared(int result, const void *from, void *stream)
{
    if (result != 0 || !is_shared(from))
        return result;
    wfs_shared.waits++;
    void *driver = dlopen(DRIVER, RTLD_LAZY | RTLD_NOLOAD);
    int (*await)(void *) = driver ? dlsym(driver, "cuStreamSynchronize") : NULL;
    return await ? await(stream) : NOT_FOUND;
}

static int copy(void *to, const void *from, size_t length, int kind)
{
    return await_if_shared(real_copy(to, from, length, kind), from, NULL);
}

static int copy_on_stream(void *to, const void *from, size_t length, int kind, void *stream)
{
    return await_if_shared(real_copy_on_stream(to, from, length, kind, stream), from, stream);
}

void wfs_install_waits(void)
{
    wfs_redirect(ALLOCATOR, "cudaMemcpy", copy, (void **)&real_copy);
    wfs_redirect(ALLOCATOR, "cudaMemcpyAsync", copy_on_stream, (void **)&real_copy_on_stream);
}
