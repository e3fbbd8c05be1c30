/* Finds the checkpoints that a derivation adds, and all of their files, without parsing any. */
#pragma once

#include "format/files/index.h"

/* A reader's list_companions. It also fills in `members` and `directories`. */
int wfs_derived_list(wfs_source *source, const wfs_scope *scope, wfs_index *index,
                     wfs_error *error);
