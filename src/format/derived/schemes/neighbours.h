/* Accounts for every tensor under a layer's name, in the edit and as the layer is stored. */
#pragma once

#include "format/derived/schemes/plan.h"

/* Fails, naming it, if one is neither a part of the finished PLAN nor known to leave the values
 * alone. */
int wfs_plan_check_neighbours(wfs_plan *plan);
/* The same for a plan that has only been started: the layer has no parts, but for a marker. */
int wfs_plan_check_alone(wfs_plan *plan);
