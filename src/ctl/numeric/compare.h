/* Pairs the tensors of two checkpoints by name, and measures how far apart each pair is. */
#pragma once

#include "base/slice.h"
#include "format/manifest.h"

/* From the worst to the mildest. */
typedef enum wfs_verdict {
    WFS_ONLY_IN_A,
    WFS_ONLY_IN_B,
    WFS_OTHER_SHAPE,
    WFS_INCOMPARABLE, /* not the same bytes, and no decoder; or complex against real */
    WFS_OTHER_VALUES,
    WFS_OTHER_DTYPE, /* with equal values */
    WFS_EQUAL,
} wfs_verdict;

/* Borrows from the manifests. */
typedef struct wfs_difference {
    wfs_slice name;
    const wfs_manifest_tensor *tensors[2]; /* NULL on the side that lacks it */
    wfs_verdict verdict;
    double relative_l2; /* |B - A| / |A| */
    double largest;
} wfs_difference;

typedef struct wfs_comparison {
    wfs_difference *differences; /* worst first, without the equal ones */
    size_t count;
    size_t equal;
} wfs_comparison;

void wfs_comparison_clear(wfs_comparison *comparison);
/* PREFIXES, which end with NULL, are dropped from the start of each name for as long as one is
 * there, each once at most, unless that gives another tensor's name. */
int wfs_compare_manifests(wfs_comparison *comparison, const wfs_manifest *const manifests[2],
                          const char *const *prefixes, wfs_error *error);
