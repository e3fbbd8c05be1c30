/* The names in a directory: all of them, or those that bear on one file's checkpoint. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Both append names to NAMES, each ended by a NUL. */
int wfs_names_read(const char *directory, wfs_text *names, wfs_error *error);
/* Those that may belong to the checkpoint of FILE, or decide its name. Some may not exist, or be
 * there twice. IS_HEAD says that FILE is that checkpoint's index, or that it has none. */
int wfs_names_related(const char *directory, const char *file, bool is_head, wfs_text *names,
                      wfs_error *error);
