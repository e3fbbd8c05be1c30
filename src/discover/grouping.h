/* Decides which files of a directory belong together, and names each group. */
#pragma once

#include "discover/catalog.h"

/* Takes over LISTING, even on failure. */
int wfs_catalog_build(wfs_catalog *catalog, wfs_listing *listing, const wfs_scope *scope,
                      wfs_error *error);
int wfs_catalog_read(wfs_catalog *catalog, const char *directory, const wfs_scope *scope,
                     wfs_error *error);
