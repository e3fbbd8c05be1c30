/* The table of schemes. A layer is decoded only if a row recognises its tensors, every description
 * of it is understood and allows that row, and nothing else lies under its name. */
#pragma once

#include "format/derived/schemes/plan.h"

/* Finishes a PLAN that has been started for quantised values. EIO is a refusal, which names what
 * was not understood. */
int wfs_plan_make(wfs_plan *plan);
