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

typedef enum wfs_remote_use {
    /* A reader who wants most of a file that is being fetched waits for that copy. */
    WFS_REMOTE_READ,
    /* For the fetcher itself. */
    WFS_FETCH_THROUGH_CACHE,
    WFS_FETCH_PAST_CACHE,
} wfs_remote_use;

/* The entry's site outlasts it. */
wfs_source *wfs_remote_source_new(const wfs_remote_entry *entry, wfs_remote_use use,
                                  wfs_error *error);
