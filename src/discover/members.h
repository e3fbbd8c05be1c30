/* Finds the checkpoints that a derivation adds, and all of their files, without parsing any.
 *
 * Grouping a directory finds its derivations, which lead to other directories that are grouped in
 * turn. So grouping.c lends this module the function that does that. */
#pragma once

#include "discover/catalog.h"
#include "format/files/index.h"

/* Of edits and differences. */
#define WFS_MAX_NESTING 8

typedef int wfs_catalog_reader(wfs_catalog *catalog, const char *directory, const wfs_scope *scope,
                               wfs_error *error);

/* As a reader's list_companions, for a derivation or a WFS_BASE_FILE. It also fills in `members`
 * and `directories`. */
int wfs_members_list(wfs_catalog_reader *read_catalog, wfs_source *source, const wfs_scope *scope,
                     wfs_index *index, wfs_error *error);
