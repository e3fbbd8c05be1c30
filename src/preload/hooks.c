/* Stands between a program and the CUDA driver's copies to a GPU, and its allocations there.
 *
 * Every CUDA runtime, shared or static, finds cuGetProcAddress with dlsym, and the rest with that.
 * So those two hand out the hooks. A program that links to the driver finds them by their names.
 *
 * Another library may hook the same functions, as a memory limiter does, and no call may pass it
 * by. So each hook exists twice, and leads to what its caller would have got without us: the
 * linked one to the next symbol of its name, and the one that is handed out to what it replaced. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "preload/intercepted_copy.h"
#include "preload/interpose.h"

/* The driver's constants. */
#define DRIVER "libcuda.so.1"
#define OUT_OF_MEMORY 2
#define NOT_FOUND 500
#define PER_THREAD_STREAM ((void *)2)
#define WANTS_PER_THREAD_STREAM 2
/* A later CUDA may give these names other parameters. */
#define FIRST_UNKNOWN_VERSION 14000

/* The symbol; the name that cuGetProcAddress knows it by, from which version on; and whether its
 * default stream is the thread's. Of a name's versions, the later comes first, and so does the one
 * for the thread's stream. */
#define HOOKS(X)                                                                                   \
    X(cuGetProcAddress_v2, "cuGetProcAddress", 12000, false)                                       \
    X(cuGetProcAddress, "cuGetProcAddress", 11030, false)                                          \
    X(cuMemcpy_ptds, "cuMemcpy", 7000, true)                                                       \
    X(cuMemcpy, "cuMemcpy", 4000, false)                                                           \
    X(cuMemcpyAsync_ptsz, "cuMemcpyAsync", 7000, true)                                             \
    X(cuMemcpyAsync, "cuMemcpyAsync", 4000, false)                                                 \
    X(cuMemcpyHtoD_v2_ptds, "cuMemcpyHtoD", 7000, true)                                            \
    X(cuMemcpyHtoD_v2, "cuMemcpyHtoD", 3020, false)                                                \
    X(cuMemcpyHtoDAsync_v2_ptsz, "cuMemcpyHtoDAsync", 7000, true)                                  \
    X(cuMemcpyHtoDAsync_v2, "cuMemcpyHtoDAsync", 3020, false)                                      \
    X(cuMemAlloc_v2, "cuMemAlloc", 3020, false)                                                    \
    X(cuMemAllocPitch_v2, "cuMemAllocPitch", 3020, false)                                          \
    X(cuMemAllocAsync_ptsz, "cuMemAllocAsync", 11020, true)                                        \
    X(cuMemAllocAsync, "cuMemAllocAsync", 11020, false)                                            \
    X(cuMemAllocFromPoolAsync_ptsz, "cuMemAllocFromPoolAsync", 11020, true)                        \
    X(cuMemAllocFromPoolAsync, "cuMemAllocFromPoolAsync", 11020, false)                            \
    X(cuMemCreate, "cuMemCreate", 10020, false)

enum {
#define NUMBER(symbol, ...) HOOK_##symbol,
    HOOKS(NUMBER) HOOK_COUNT
};

typedef struct hook {
    const char *symbol;
    const char *name;
    int version;
    bool is_per_thread;
    void *linked;
    void *handed_out;
    _Atomic(void *) next;
    _Atomic(void *) replaced;
} hook;

static hook hooks[HOOK_COUNT];

static void *find_in(const char *library, const hook *h)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void *found = handle ? wfs_libc_dlsym()(handle, h->symbol) : NULL;
    return found == h->linked ? NULL : found;
}

/* What the code at CALLER would have been linked to, or NULL. What came with dlopen is not among
 * the next symbols: the driver, or a stub of the caller's that has yet to load it. */
static void *next_of(hook *h, const void *caller)
{
    void *next = h->next;
    if (next)
        return next;
    next = wfs_libc_dlsym()(RTLD_NEXT, h->symbol);
    if (!next)
        next = find_in(DRIVER, h);
    Dl_info info;
    if (!next && dladdr(caller, &info))
        next = find_in(info.dli_fname, h);
    if (next)
        h->next = next;
    return next;
}

static bool share_a_library(const void *a, const void *b)
{
    Dl_info first;
    Dl_info second;
    return a == b ||
           (dladdr(a, &first) && dladdr(b, &second) && first.dli_fbase == second.dli_fbase);
}

/* Ours in place of FOUND. But another library's hook that asks for the driver's function must get
 * that, if ours leads to it. */
static void *substitute(hook *h, void *found)
{
    if (!found || found == h->linked || found == h->handed_out)
        return found;
    void *known = NULL;
    bool is_hooked = atomic_compare_exchange_strong(&h->replaced, &known, found) ||
                     share_a_library(known, found);
    return is_hooked ? h->handed_out : found;
}

/* Follows a cuGetProcAddress that gave RESULT, and returns that. */
static int hook_address(int result, const char *name, void **found, int version, uint64_t flags)
{
    if (result != 0)
        return result;
    bool is_per_thread = flags & WANTS_PER_THREAD_STREAM;
    for (hook *h = hooks; h < hooks + HOOK_COUNT && version < FIRST_UNKNOWN_VERSION; h++) {
        if (strcmp(name, h->name) == 0 && version >= h->version &&
            (is_per_thread || !h->is_per_thread)) {
            *found = substitute(h, *found);
            break;
        }
    }
    return 0;
}

/* Defines both hooks of a symbol. BODY returns their result, and has `real` to call. */
#define HOOK(symbol, body, ...)                                                                    \
    WFS_EXPORTED int symbol(__VA_ARGS__);                                                          \
    int symbol(__VA_ARGS__)                                                                        \
    {                                                                                              \
        __typeof__(symbol) *real = next_of(&hooks[HOOK_##symbol], __builtin_return_address(0));    \
        return real ? (body) : NOT_FOUND;                                                          \
    }                                                                                              \
    static int handed_out_##symbol(__VA_ARGS__)                                                    \
    {                                                                                              \
        __typeof__(symbol) *real = hooks[HOOK_##symbol].replaced;                                  \
        return (body);                                                                             \
    }

HOOK(cuGetProcAddress, hook_address(real(name, found, version, flags), name, found, version, flags),
     const char *name, void **found, int version, uint64_t flags)
HOOK(cuGetProcAddress_v2,
     hook_address(real(name, found, version, flags, status), name, found, version, flags),
     const char *name, void **found, int version, uint64_t flags, void *status)

static void *stream_of(size_t number, void *stream)
{
    return !stream && hooks[number].is_per_thread ? PER_THREAD_STREAM : stream;
}

static void *drivers(const char *symbol)
{
    void *driver = dlopen(DRIVER, RTLD_LAZY | RTLD_NOLOAD);
    return driver ? wfs_libc_dlsym()(driver, symbol) : NULL;
}

/* The engine's own copies come through the hooks too, and so may one that another library passes
 * on. Only the outermost is offered. */
static _Thread_local unsigned depth;

#define OFFER(symbol, on, is_upload, call)                                                         \
    ({                                                                                             \
        wfs_intercepted_copy copy = {to, from, length, stream_of(HOOK_##symbol, on), is_upload};   \
        bool is_outermost = depth++ == 0;                                                          \
        int result = is_outermost && wfs_intercepted_copy_is_taken(&copy) ? 0 : (call);            \
        depth--;                                                                                   \
        result;                                                                                    \
    })
#define COPY(symbol, is_upload)                                                                    \
    HOOK(symbol, OFFER(symbol, NULL, is_upload, real(to, from, length)), void *to,                 \
         const void *from, size_t length)
#define COPY_ON_STREAM(symbol, is_upload)                                                          \
    HOOK(symbol, OFFER(symbol, stream, is_upload, real(to, from, length, stream)), void *to,       \
         const void *from, size_t length, void *stream)

COPY(cuMemcpy, false)
COPY(cuMemcpy_ptds, false)
COPY(cuMemcpyHtoD_v2, true)
COPY(cuMemcpyHtoD_v2_ptds, true)
COPY_ON_STREAM(cuMemcpyAsync, false)
COPY_ON_STREAM(cuMemcpyAsync_ptsz, false)
COPY_ON_STREAM(cuMemcpyHtoDAsync_v2, true)
COPY_ON_STREAM(cuMemcpyHtoDAsync_v2_ptsz, true)

/* The start of the driver's CUmemAllocationProp. */
typedef struct placement {
    int type;
    int handle_types;
    int location_type;
    int location;
} placement;

#define ON_A_GPU 1 /* as a location's type */

/* The number of the GPU that WHERE names, or without it the current context's; or -1. */
static int gpu_of(const placement *where)
{
    if (where)
        return where->location_type == ON_A_GPU ? where->location : -1;
    int (*ask)(int *) = drivers("cuCtxGetDevice");
    int gpu;
    return ask && ask(&gpu) == 0 ? gpu : -1;
}

/* An allocation that finds no memory is made again once the idle resident copies have gone. */
#define ALLOCATION(symbol, where, arguments, ...)                                                  \
    HOOK(symbol, ({                                                                                \
             bool is_outermost = depth++ == 0;                                                     \
             int result = real arguments;                                                          \
             if (result == OUT_OF_MEMORY && is_outermost && wfs_make_room(gpu_of(where)))          \
                 result = real arguments;                                                          \
             depth--;                                                                              \
             result;                                                                               \
         }),                                                                                       \
         __VA_ARGS__)

ALLOCATION(cuMemAlloc_v2, NULL, (made, size), void *made, size_t size)
ALLOCATION(cuMemAllocPitch_v2, NULL, (made, pitch, width, height, element), void *made,
           size_t *pitch, size_t width, size_t height, unsigned element)
ALLOCATION(cuMemAllocAsync, NULL, (made, size, stream), void *made, size_t size, void *stream)
ALLOCATION(cuMemAllocAsync_ptsz, NULL, (made, size, stream), void *made, size_t size, void *stream)
ALLOCATION(cuMemAllocFromPoolAsync, NULL, (made, size, pool, stream), void *made, size_t size,
           void *pool, void *stream)
ALLOCATION(cuMemAllocFromPoolAsync_ptsz, NULL, (made, size, pool, stream), void *made, size_t size,
           void *pool, void *stream)
ALLOCATION(cuMemCreate, where, (made, size, where, flags), void *made, size_t size,
           const placement *where, unsigned long long flags)

#define ROW(symbol, name, version, is_per_thread)                                                  \
    {#symbol, name, version, is_per_thread, symbol, handed_out_##symbol},
static hook hooks[HOOK_COUNT] = {HOOKS(ROW)};

static hook *hook_of(const char *symbol)
{
    for (hook *h = hooks; symbol[0] == 'c' && h < hooks + HOOK_COUNT; h++)
        if (strcmp(symbol, h->symbol) == 0)
            return h;
    return NULL;
}

/* What RTLD_NEXT and RTLD_DEFAULT find depends on the address that dlsym returns to. So the last
 * call here must be a jump, which the build's flags see to and a test checks. */
WFS_EXPORTED void *dlsym(void *restrict handle, const char *restrict name)
{
    hook *h = hook_of(name);
    /* A program that asks whether it has a driver must not take us for one. */
    if (h && handle != RTLD_NEXT && wfs_libc_dlsym()(handle, name) == h->linked &&
        !next_of(h, __builtin_return_address(0))) {
        wfs_libc_dlsym()(RTLD_NEXT, name); /* for dlerror */
        return NULL;
    }
    if (h && handle != RTLD_NEXT && handle != RTLD_DEFAULT)
        return substitute(h, wfs_next_dlsym()(handle, name));
    return wfs_next_dlsym()(handle, name);
}
