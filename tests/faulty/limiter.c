/* Another library that hooks the CUDA driver, as a memory limiter does: it has a dlsym of its own,
 * hands out its own allocation, and counts calls. It also plays a program that links to the
 * driver, since its calls go to the first symbol of their name. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, void *status);
int cuMemcpyHtoD_v2(void *to, const void *from, size_t length);
int limited_allocation(void);
int find_as_linked(const char *name, void **found);
int copy_as_linked(void *to, const void *from, size_t length);

int limiter_allocations;
int limiter_copies;

static void *libc_dlsym(void *handle, const char *name)
{
    __typeof__(dlsym) *real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!real)
        real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    return real(handle, name);
}

/* Its RTLD_NEXT starts after this library, whoever asks. */
void *dlsym(void *restrict handle, const char *restrict name)
{
    void *volatile found = libc_dlsym(handle, name);
    return found;
}

static void *of_driver(const char *name)
{
    return libc_dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
}

/* It is always out of memory. */
int limited_allocation(void)
{
    limiter_allocations++;
    return 2;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, void *status)
{
    __typeof__(cuGetProcAddress_v2) *real = of_driver("cuGetProcAddress_v2");
    if (strcmp(name, "cuMemAlloc") != 0)
        return real(name, found, version, flags, status);
    *found = limited_allocation;
    return 0;
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t length)
{
    __typeof__(cuMemcpyHtoD_v2) *real;
    cuGetProcAddress_v2("cuMemcpyHtoD", (void **)&real, 12000, 0, NULL);
    limiter_copies++;
    return real(to, from, length);
}

int find_as_linked(const char *name, void **found)
{
    return cuGetProcAddress_v2(name, found, 12000, 0, NULL);
}

int copy_as_linked(void *to, const void *from, size_t length)
{
    return cuMemcpyHtoD_v2(to, from, length);
}
