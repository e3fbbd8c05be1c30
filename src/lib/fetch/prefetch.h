/* What the head start of `run` needs besides wfs_prefetch. */
#pragma once

#include <weightfs/fetch.h>

#include "base/error.h"

#define WFS_NO_PREFETCH_VARIABLE "WEIGHTFS_NO_PREFETCH"

/* Fails for a MODEL that it would refuse by its spelling, without a look at any file. */
int wfs_prefetch_check(const char *model, wfs_error *error);
/* wfs_prefetch, which at its end calls THEN for each file that it chose, unless that is NULL. */
int wfs_prefetch_each(const char *const *models, const char *const *arguments,
                      wfs_prefetch_progress progress, void (*then)(void *context, const char *file),
                      void *context, wfs_error *error);
