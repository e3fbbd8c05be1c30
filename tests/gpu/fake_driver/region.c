/* The address ranges that the driver knows about in this process. */
#include <sys/mman.h>

#include "fake.h"

region *region_add(enum kind kind, uintptr_t base, size_t size, int fd)
{
    region *added = malloc(sizeof(*added));
    if (!added || !base)
        abort();
    *added = (region){
        .next = driver.regions,
        .kind = kind,
        .base = base,
        .size = size,
        .context = current_context(),
        .fd = fd,
        .access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    return driver.regions = added;
}

region *region_overlapping(unsigned kinds, uintptr_t base, size_t size)
{
    for (region *r = driver.regions; r; r = r->next)
        if (r->kind & kinds && (base >= r->base ? base - r->base < r->size : r->base - base < size))
            return r;
    return NULL;
}

region *region_holding(unsigned kinds, uintptr_t base, size_t size)
{
    region *r = region_overlapping(kinds, base, 1);
    return r && size <= r->size - (base - r->base) ? r : NULL;
}

region *region_at(unsigned kinds, uintptr_t base)
{
    region *r = region_overlapping(kinds, base, 1);
    return r && r->base == base ? r : NULL;
}

CUresult region_remove(region *gone, const char *function)
{
    bool busy = work_touches(gone->base, gone->size);
    region **link = &driver.regions;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    if (gone->fd >= 0)
        close(gone->fd);
    if (!(gone->kind & (MAPPED | REGISTERED)))
        munmap((void *)gone->base, gone->size);
    free(gone);
    return busy ? violation(function, "queued work still uses this memory") : CUDA_SUCCESS;
}

void regions_drop(CUcontext context)
{
    for (region *r = driver.regions, *next; r; r = next) {
        next = r->next;
        if (r->context == context && !(r->kind & (MAPPED | RESERVED)))
            region_remove(r, __func__);
    }
}

uintptr_t reserve_addresses(size_t size, size_t alignment)
{
    size_t page = (size_t)getpagesize();
    size_t pages = (size + page - 1) / page * page;
    char *start = mmap(NULL, pages + alignment, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return 0;
    size_t head = -(uintptr_t)start % alignment;
    if (head)
        munmap(start, head);
    munmap(start + head + pages, alignment - head);
    return (uintptr_t)start + head;
}
