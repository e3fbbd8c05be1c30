/* Host memory counted against host_limit=.
 *
 * The daemon shares its host budget with the workers through a mapping, so it holds only atomics.
 * Each GPU has an account of its own, which can be wiped when its worker dies. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define WFS_MAX_GPUS 32

typedef struct wfs_host_budget {
    uint64_t limit;
    _Atomic uint64_t active;                /* resident copies */
    _Atomic uint64_t mapped[WFS_MAX_GPUS];  /* pinned pages of source files */
    _Atomic uint64_t staging[WFS_MAX_GPUS]; /* only reported: it has a fixed bound of its own */
} wfs_host_budget;

typedef struct wfs_account {
    wfs_host_budget *host_budget;
    unsigned index;
    int fd; /* the memfd that holds the budget, where workers share it */
} wfs_account;

static inline uint64_t wfs_host_budget_sum(const _Atomic uint64_t accounts[WFS_MAX_GPUS])
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < WFS_MAX_GPUS; i++)
        sum += accounts[i];
    return sum;
}

static inline uint64_t wfs_host_budget_headroom(const wfs_host_budget *host_budget)
{
    uint64_t used = host_budget->active + wfs_host_budget_sum(host_budget->mapped);
    return used < host_budget->limit ? host_budget->limit - used : 0;
}

/* Adds BYTES to one of the host budget's counters, unless that passes the limit. */
static inline bool wfs_host_budget_take(wfs_host_budget *host_budget, _Atomic uint64_t *counter,
                                        uint64_t bytes)
{
    *counter += bytes;
    if (host_budget->active + wfs_host_budget_sum(host_budget->mapped) <= host_budget->limit)
        return true;
    *counter -= bytes;
    return false;
}
