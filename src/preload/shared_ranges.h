/* Where the resident copies lie that the program's tensors share under --share.
 *
 * Torch gives such a tensor memory of its own with a copy on one stream, and then lets any stream
 * use the new address, though the program has ordered nothing after that copy. So a copy from one
 * of these ranges is waited for. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define WFS_SHARED_RANGES 256

/* The Python package finds this by its name, and alone writes the ranges (_unedited/holdings.py).
 */
typedef struct wfs_shared_ranges {
    _Atomic uint64_t waits; /* by which it checks that torch's copies come this way */
    _Atomic uint64_t count; /* of the ranges that were ever used */
    struct {
        _Atomic uint64_t start;
        _Atomic uint64_t size; /* 0 for none */
    } ranges[WFS_SHARED_RANGES];
} wfs_shared_ranges;

/* Whether a copy from FROM has to be waited for. It is then counted. */
bool wfs_shared_ranges_await(const void *from);
