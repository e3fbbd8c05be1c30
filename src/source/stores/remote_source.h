/* A file of a site as a source: an object of the cache, which the site's protocol fetches. */
#pragma once

#include "source/source.h"
#include "source/stores/protocol.h"

/* Whether the site still has VERSION under its name; -ESTALE if not. */
typedef int (*wfs_remote_check)(wfs_site *site, const wfs_remote_version *version,
                                wfs_error *error);

/* One version of a site's file. It borrows all that it points to. */
typedef struct wfs_remote_entry {
    wfs_site *site;
    wfs_remote_check check;
    const char *name; /* its real path */
    const char *below;
    wfs_remote_file file;
    wfs_digest identity; /* equal only for equal content */
    wfs_stamp stamp;
} wfs_remote_entry;

/* Sets the last two members from the site, `below` and the file. */
int wfs_remote_entry_identify(wfs_remote_entry *entry, wfs_error *error);

/* The entry's site outlasts it. Unless IS_CACHED, it reads past the cache's files. */
wfs_source *wfs_remote_source_new(const wfs_remote_entry *entry, bool is_cached, wfs_error *error);
