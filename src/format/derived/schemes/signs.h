/* Tells whether a tensor is quantised, in any scheme at all, so that none is passed over. */
#pragma once

#include "format/derived/schemes/plan.h"

/* Of the values that PLAN has been started for: as the edit has them, or as they are stored. */
int wfs_plan_is_quantised(wfs_plan *plan, bool *is_quantised);
/* Whether they are FP8 with nothing beside them that might be a scale, and so mean what they say.
 */
int wfs_plan_is_plain_fp8(wfs_plan *plan, bool *is_plain);
/* Turns to ITEM, and fails if its numbers are not the values that it stands for. */
int wfs_plan_refuse_quantised(wfs_plan *plan, wfs_item *item);
