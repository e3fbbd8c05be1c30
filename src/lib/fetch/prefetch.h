/* What wfs_prefetch decides without a look at any file, for a caller that cannot wait for one. */
#pragma once

#include "base/error.h"

#define WFS_NO_PREFETCH_VARIABLE "WEIGHTFS_NO_PREFETCH"

/* Fails for a MODEL that it would refuse by its spelling. */
int wfs_prefetch_check(const char *model, wfs_error *error);
