/* A file of a site as a source: an object of the cache, which the site's protocol fetches. */
#pragma once

#include "source/source.h"
#include "source/stores/protocol.h"

int wfs_remote_stamp(const wfs_site *site, const char *below, const wfs_remote_file *file,
                     wfs_stamp *stamp, wfs_error *error);

/* Whether the site still has VERSION under its name; -ESTALE if not. */
typedef int (*wfs_remote_check)(wfs_site *site, const wfs_remote_version *version,
                                wfs_error *error);

/* SITE outlasts it. */
wfs_source *wfs_remote_source_new(wfs_site *site, const char *below, const char *name,
                                  const wfs_remote_file *file, const wfs_stamp *stamp,
                                  wfs_remote_check check, wfs_error *error);
