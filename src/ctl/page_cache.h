/* How much of a checkpoint's files is in the page cache, and emptying it of them. */
#pragma once

#include "format/model.h"

/* Stores the part, from 0 to 1, of the model's source pages that is cached. */
int wfs_cached_part(const wfs_model *model, double *part, wfs_error *error);
/* Fails if the pages stay, as they do on tmpfs or while a process has them mapped. */
int wfs_drop_cached(const wfs_model *model, wfs_error *error);
