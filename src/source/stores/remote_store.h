/* A URL as a store: hf://ORG/NAME[@REV][/PATH], s3://BUCKET/PREFIX, or http(s)://HOST/PATH.
 *
 * A store remembers what it has been told, so one load sees one version of each file. Listing a
 * directory again, or checking a source, asks anew. A repository of the Hub is pinned to a commit,
 * which is part of the store's root, so that its paths name the same files in another process. */
#pragma once

#include "source/store.h"
#include "source/stores/remote_source.h"

/* Whether PATH starts with one of those schemes, in either case. */
bool wfs_is_url(const char *path);

/* Sets *STORE, and REAL to the path that URL names in it, which need not exist. Offline, the Hub's
 * own cache may stand for a repository: then *STORE is NULL and REAL a local path. */
int wfs_remote_store_open(const char *url, wfs_store **store, char real[PATH_MAX],
                          wfs_error *error);

/* Borrowed. NULL for a store of another kind. */
const wfs_site *wfs_remote_store_site(const wfs_store *store);
/* The version STAMP of the real PATH, which ENTRY borrows, in a store that has a site. */
int wfs_remote_store_entry(wfs_store *store, const char *path, const wfs_stamp *stamp,
                           wfs_remote_entry *entry, wfs_error *error);

/* PATH, or a URL without its password and query, for a message. The caller frees it; NULL when
 * memory runs out. */
char *wfs_path_to_show(const char *path);
