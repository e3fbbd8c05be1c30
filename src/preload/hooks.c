/* Stands between a program and the CUDA driver's copies to a GPU.
 *
 * Every CUDA runtime, shared or static, finds cuGetProcAddress with dlsym, and the rest with that.
 * So those two hand out the hooks. A program that links to the driver finds them by their names. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "preload/offer.h"

#define EXPORTED __attribute__((visibility("default")))

/* The driver's constants. */
#define DRIVER "libcuda.so.1"
#define NOT_FOUND 500
#define PER_THREAD_STREAM ((void *)2)
#define WANTS_PER_THREAD_STREAM 2
/* A later CUDA may give these names other parameters. */
#define FIRST_UNKNOWN_VERSION 14000

/* The symbol; the name that cuGetProcAddress knows it by, from which version on; and whether its
 * default stream is the thread's. Of a name's versions, the later comes first. */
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
    X(cuMemcpyHtoDAsync_v2, "cuMemcpyHtoDAsync", 3020, false)

enum {
#define NUMBER(symbol, ...) HOOK_##symbol,
    HOOKS(NUMBER) HOOK_COUNT
};

typedef struct hook {
    const char *symbol;
    const char *name;
    int version;
    bool is_per_thread;
    void *ours;
    _Atomic(void *) real;
} hook;

static hook hooks[HOOK_COUNT];

typedef void *finder(void *handle, const char *name);

/* Another preloaded library may have a dlsym too, and a sanitizer calls ours before any
 * constructor has run. */
static finder *next_dlsym(void)
{
    static const char *const versions[] = {"GLIBC_2.2.5", "GLIBC_2.17", "GLIBC_2.34"};
    static _Atomic(finder *) next;
    for (size_t i = 0; !next && i < sizeof(versions) / sizeof(*versions); i++) {
        finder *libc = dlvsym(RTLD_NEXT, "dlsym", versions[i]);
        next = libc ? libc(RTLD_NEXT, "dlsym") : NULL;
    }
    return next;
}

/* Where the program has not told us what it would have got, that is the next of the name. */
static void *real_of(hook *h)
{
    if (!h->real)
        h->real = next_dlsym()(RTLD_NEXT, h->symbol);
    void *driver = h->real ? NULL : dlopen(DRIVER, RTLD_LAZY | RTLD_NOLOAD);
    if (driver)
        h->real = next_dlsym()(driver, h->symbol);
    return h->real;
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
    void *known = NULL;
    bool is_hooked =
        found && found != h->ours &&
        (atomic_compare_exchange_strong(&h->real, &known, found) || share_a_library(known, found));
    return is_hooked ? h->ours : found;
}

static void hook_address(const char *name, void **found, int version, uint64_t flags)
{
    bool is_per_thread = flags & WANTS_PER_THREAD_STREAM && strcmp(name, "cuGetProcAddress") != 0;
    for (hook *h = hooks; h < hooks + HOOK_COUNT && version < FIRST_UNKNOWN_VERSION; h++) {
        if (strcmp(name, h->name) == 0 && version >= h->version &&
            h->is_per_thread == is_per_thread) {
            *found = substitute(h, *found);
            return;
        }
    }
}

/* Calls the real function, from the hook of that name. */
#define CALL(symbol, ...)                                                                          \
    ({                                                                                             \
        __typeof__(symbol) *real_ = real_of(&hooks[HOOK_##symbol]);                                \
        real_ ? real_(__VA_ARGS__) : NOT_FOUND;                                                    \
    })
#define HOOK(symbol, ...)                                                                          \
    EXPORTED int symbol(__VA_ARGS__);                                                              \
    int symbol(__VA_ARGS__)

HOOK(cuGetProcAddress, const char *name, void **found, int version, uint64_t flags)
{
    int result = CALL(cuGetProcAddress, name, found, version, flags);
    if (result == 0)
        hook_address(name, found, version, flags);
    return result;
}

HOOK(cuGetProcAddress_v2, const char *name, void **found, int version, uint64_t flags, void *status)
{
    int result = CALL(cuGetProcAddress_v2, name, found, version, flags, status);
    if (result == 0)
        hook_address(name, found, version, flags);
    return result;
}

static bool is_taken(size_t number, wfs_offer offer)
{
    if (!offer.stream && hooks[number].is_per_thread)
        offer.stream = PER_THREAD_STREAM;
    return wfs_offer_is_taken(&offer);
}

#define COPY(symbol, is_upload)                                                                    \
    HOOK(symbol, void *to, const void *from, size_t length)                                        \
    {                                                                                              \
        return is_taken(HOOK_##symbol, (wfs_offer){to, from, length, NULL, is_upload})             \
                   ? 0                                                                             \
                   : CALL(symbol, to, from, length);                                               \
    }
#define COPY_ON_STREAM(symbol, is_upload)                                                          \
    HOOK(symbol, void *to, const void *from, size_t length, void *stream)                          \
    {                                                                                              \
        return is_taken(HOOK_##symbol, (wfs_offer){to, from, length, stream, is_upload})           \
                   ? 0                                                                             \
                   : CALL(symbol, to, from, length, stream);                                       \
    }

COPY(cuMemcpy, false)
COPY(cuMemcpy_ptds, false)
COPY(cuMemcpyHtoD_v2, true)
COPY(cuMemcpyHtoD_v2_ptds, true)
COPY_ON_STREAM(cuMemcpyAsync, false)
COPY_ON_STREAM(cuMemcpyAsync_ptsz, false)
COPY_ON_STREAM(cuMemcpyHtoDAsync_v2, true)
COPY_ON_STREAM(cuMemcpyHtoDAsync_v2_ptsz, true)

#define ROW(symbol, name, version, is_per_thread) {#symbol, name, version, is_per_thread, symbol},
static hook hooks[HOOK_COUNT] = {HOOKS(ROW)};

/* What RTLD_NEXT and RTLD_DEFAULT find depends on the address that dlsym returns to. So the last
 * call here must be a jump, which the build's flags see to and a test checks. */
EXPORTED void *dlsym(void *restrict handle, const char *restrict name)
{
    bool may_be_hooked = handle != RTLD_NEXT && handle != RTLD_DEFAULT && name[0] == 'c';
    for (hook *h = hooks; may_be_hooked && h < hooks + HOOK_COUNT; h++)
        if (strcmp(name, h->symbol) == 0)
            return substitute(h, next_dlsym()(handle, name));
    return next_dlsym()(handle, name);
}
