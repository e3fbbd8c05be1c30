/* Host memory counted against host_limit=.
 *
 * The daemon shares its ledger with the workers through a mapping, so it holds only atomics. Each
 * GPU has an account of its own, which can be wiped when its worker dies. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define WFS_MAX_GPUS 32

typedef struct wfs_ledger {
    uint64_t limit;
    _Atomic uint64_t active;                /* resident copies */
    _Atomic uint64_t mapped[WFS_MAX_GPUS];  /* pinned pages of source files */
    _Atomic uint64_t staging[WFS_MAX_GPUS]; /* only reported: it has a fixed bound of its own */
} wfs_ledger;

typedef struct wfs_account {
    wfs_ledger *ledger;
    unsigned index;
} wfs_account;

static inline uint64_t wfs_ledger_sum(const _Atomic uint64_t accounts[WFS_MAX_GPUS])
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < WFS_MAX_GPUS; i++)
        sum += accounts[i];
    return sum;
}

static inline uint64_t wfs_ledger_headroom(const wfs_ledger *ledger)
{
    uint64_t used = ledger->active + wfs_ledger_sum(ledger->mapped);
    return used < ledger->limit ? ledger->limit - used : 0;
}

/* Adds BYTES to one of the ledger's counters, unless that passes the limit. */
static inline bool wfs_ledger_take(wfs_ledger *ledger, _Atomic uint64_t *counter, uint64_t bytes)
{
    *counter += bytes;
    if (ledger->active + wfs_ledger_sum(ledger->mapped) <= ledger->limit)
        return true;
    *counter -= bytes;
    return false;
}
