/* The step `average`: the weighted sum of checkpoints, tensor by tensor. */
#pragma once

#include "format/derived/schemes/plan.h"

/* One checkpoint of the sum. Its tensors are judged in an edit of their own. */
typedef struct wfs_term {
    const wfs_manifest *manifest;
    uint32_t first;   /* the number that its sources start at in the edit */
    const char *path; /* as the step names it */
    double weight;
} wfs_term;

/* Adds the sums to the edit of PLAN, and the work to VISITS. */
int wfs_edit_average(wfs_plan *plan, const wfs_term *terms, size_t count, uint64_t *visits);
/* Makes STORED, which keeps its dtype, the sum of COUNT tensors of floats of its shape, each times
 * its weight. STORED may be among them. */
int wfs_edit_sum(wfs_edit_state *edit, wfs_manifest_tensor *stored,
                 const wfs_manifest_tensor *const *tensors, const double *weights, size_t count,
                 wfs_error *error);
