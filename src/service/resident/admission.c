#include "service/resident/admission.h"

#include <stdlib.h>

static int compare_ages(const void *left, const void *right)
{
    const wfs_victim *a = left;
    const wfs_victim *b = right;
    return (a->idle_since > b->idle_since) - (a->idle_since < b->idle_since);
}

bool wfs_admit(uint64_t needed, uint64_t headroom, wfs_victim *idle, size_t count, size_t *chosen)
{
    if (count)
        qsort(idle, count, sizeof(*idle), compare_ages);
    for (*chosen = 0; headroom < needed && *chosen < count; ++*chosen)
        headroom += idle[*chosen].bytes;
    return needed <= headroom;
}
