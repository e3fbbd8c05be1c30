/* A URL as a store: hf://ORG/NAME[@REV][/PATH], s3://BUCKET/PREFIX, or http(s)://HOST/PATH.
 *
 * A store remembers what it has been told, so one load sees one version of each file. Listing a
 * directory again, or checking a source, asks anew. A repository of the Hub is pinned to a commit,
 * which is part of the store's root, so that its paths name the same files in another process. */
#pragma once

#include "source/store.h"

/* Whether PATH starts with one of those schemes, in either case. */
bool wfs_is_url(const char *path);

/* Sets *STORE, and REAL to the path that URL names in it, which need not exist. Offline, the Hub's
 * own cache may stand for a repository: then *STORE is NULL and REAL a local path. */
int wfs_remote_store_open(const char *url, wfs_store **store, char real[PATH_MAX],
                          wfs_error *error);
