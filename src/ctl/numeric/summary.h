/* What a tensor's values are like, found on all processors and in bounded memory. */
#pragma once

#include "ctl/numeric/moments.h"
#include "format/manifest.h"

typedef struct wfs_summary_request {
    const wfs_manifest *manifest;
    bool (*is_wanted)(const void *context, const wfs_tensor *tensor); /* NULL for all */
    /* Gets them in the manifest's order. SUMMARY is NULL for a tensor without values, whose bytes
     * have been read all the same. */
    int (*take)(void *context, const wfs_manifest_tensor *stored, const wfs_summary *summary,
                wfs_error *error);
    void *context;
    bool with_bins; /* which takes a second reading of most tensors */
} wfs_summary_request;

/* Shows a progress bar, which is off the screen while `take` runs. */
int wfs_summarise(const wfs_summary_request *request, wfs_error *error);
