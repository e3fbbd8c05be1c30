/* Finds the finite values that a cast has made infinite, or NaN where its type has no infinity. */
#pragma once

#include "layout/layout.h"

#define WFS_NO_OVERFLOW UINT64_MAX

typedef struct wfs_overflow {
    uint64_t offset; /* of the element in the layout, or WFS_NO_OVERFLOW */
    double value;    /* before any cast */
} wfs_overflow;

/* Looks for one among the elements that start in BYTES, the LENGTH bytes at OFFSET in LAYOUT. It
 * reads the sources only where a result is not finite. Safe from several threads. */
int wfs_overflow_find(const wfs_layout *layout, uint64_t offset, const void *bytes, size_t length,
                      wfs_overflow *found, wfs_error *error);
