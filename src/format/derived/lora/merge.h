/* The step `merge`: does to the tensors what peft's merge_and_unload does with a LoRA. */
#pragma once

#include "format/derived/average.h"

/* Merges ADAPTER, which is made of FILES and whose weight is the step's scale, into the edit of
 * PLAN. Adds the work to VISITS. */
int wfs_edit_merge(wfs_plan *plan, const wfs_term *adapter, const wfs_fileset *files,
                   uint64_t *visits);
