/* The names in a directory that bear on one file's checkpoint. */
#pragma once

#include "source/store.h"

/* Appends to NAMES, each ended by a NUL, those that may belong to the checkpoint of FILE, or decide
 * its name. Some may not exist, or be there twice. IS_HEAD says that FILE is that checkpoint's
 * index, or that it has none. */
int wfs_names_related(wfs_store *store, const char *directory, const char *file, bool is_head,
                      wfs_text *names, wfs_error *error);
