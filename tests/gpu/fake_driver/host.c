/* Pinned and registered host memory. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "fake.h"

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    ENTER(true);
    TRY(check_allocation(__func__));
    void *made = mmap(NULL, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region_add(PINNED, (uintptr_t)made, bytesize, -1);
    *pp = made;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p)
{
    ENTER(true);
    TRY(spare_launches(__func__));
    region *r = region_at(PINNED, (uintptr_t)p);
    return r ? region_remove(r, __func__) : VIOLATION("this is not pinned memory");
}

/* Why the mappings from BASE to END cannot be registered, or NULL. */
static const char *objection(uintptr_t base, uintptr_t end, bool read_only)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return "/proc is not mounted";
    WFS_AUTOFREE char *line = NULL;
    size_t capacity = 0;
    const char *found = NULL;
    while (!found && base < end && getline(&line, &capacity, maps) > 0) {
        char *at;
        uintptr_t first = strtoull(line, &at, 16);
        uintptr_t last = strtoull(at + 1, &at, 16);
        const char *rights = at + 1;
        if (base < first || base >= last)
            continue;
        bool has_file = strchr(rights, '/') != NULL;
        if (rights[0] != 'r' || (rights[1] != 'w' && !read_only))
            found = "the mapping's protection does not allow this registration";
        else if (rights[3] == 'p' && has_file)
            found = "registering a private mapping of a file hangs a real driver";
        base = last;
    }
    fclose(maps);
    return found || base >= end ? found : "part of the range is not mapped";
}

/* Whether a child would share the pages at BASE copy-on-write. */
static bool is_inherited(uintptr_t base)
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    WFS_AUTOFREE char *line = NULL;
    size_t capacity = 0;
    for (bool inside = false; maps && getline(&line, &capacity, maps) > 0;) {
        char *at;
        uintptr_t first = strtoull(line, &at, 16);
        if (*at == '-')
            inside = base >= first && base < strtoull(at + 1, NULL, 16);
        if (inside && strncmp(line, "VmFlags:", 8) == 0)
            break;
    }
    if (maps)
        fclose(maps);
    return !line || !strstr(line, " dc");
}

CUresult cuMemHostRegister_v2(void *p, size_t bytesize, unsigned Flags)
{
    ENTER(true);
    TRY(spare_captures(__func__));
    TRY(check_allocation(__func__));
    uintptr_t base = (uintptr_t)p;
    size_t page = (size_t)getpagesize();
    size_t head = base % page;
    size_t pages = (head + bytesize + page - 1) / page * page;
    if (!bytesize)
        return VIOLATION("the range is empty");
    if (region_overlapping(ON_HOST, base - head, pages)) {
        VIOLATION("a page of the range is registered already");
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    const char *problem = objection(base, base + bytesize, Flags & CU_MEMHOSTREGISTER_READ_ONLY);
    if (problem)
        return VIOLATION(problem);
    if (!(Flags & CU_MEMHOSTREGISTER_READ_ONLY) && is_inherited(base))
        return VIOLATION("without MADV_DONTFORK, a fork can leave the GPU with the old pages");
    /* Pages past the end of a file cannot be pinned. */
    if (madvise((char *)p - head, pages, MADV_POPULATE_READ) < 0 && errno == EFAULT)
        return CUDA_ERROR_INVALID_VALUE;
    region *alias = region_add(ALIAS, reserve_addresses(pages, page), pages, -1);
    alias->partner = base - head;
    region_add(REGISTERED, base, bytesize, -1)->partner = alias->base + head;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p)
{
    ENTER(true);
    TRY(spare_captures(__func__));
    region *r = region_at(REGISTERED, (uintptr_t)p);
    if (!r)
        return driver.was_reset ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
                                : VIOLATION("this is not the start of a registered range");
    if (r->context != current_context())
        return VIOLATION("another context registered this range");
    TRY(spare_launches(__func__));
    bool unmapped = objection(r->base, r->base + r->size, true) != NULL;
    region_remove(region_holding(ALIAS, r->partner, 1), __func__);
    TRY(region_remove(r, __func__));
    /* A real driver waits for all of the context's work, whatever that touches. */
    if (current_context() == &driver.contexts[current_context()->ordinal])
        work_finish();
    return unmapped ? VIOLATION("the range was unmapped while registered") : CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
    ENTER(true);
    const region *r = region_holding(ON_HOST, (uintptr_t)p, 1);
    if (!r || Flags)
        return VIOLATION("this is not pinned or registered memory");
    *pdptr = r->kind == PINNED ? (uintptr_t)p : r->partner + ((uintptr_t)p - r->base);
    return CUDA_SUCCESS;
}
