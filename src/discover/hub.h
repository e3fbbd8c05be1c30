/* The Hugging Face cache on this machine. Nothing is ever downloaded. */
#pragma once

#include <stdbool.h>

#include "discover/listing.h"

/* The cache's own directories: blobs/, in a repository or beside all of them, which only its links
 * should lead to, and .no_exist/, whose empty files record what a repository lacks. */
bool wfs_is_hub_blobs(const wfs_listing *listing, const char *name);
bool wfs_is_hub_absences(const char *path);

/* A commit's hash, with room to spare. */
#define WFS_REVISION_SIZE 128

/* What the file PATH, which may be NULL, under a repository's refs/ says. */
bool wfs_hub_read_revision(wfs_store *store, const char *path, char revision[WFS_REVISION_SIZE]);
/* The path that ID stands for: a repository's name, such as "org/name", and perhaps a path in its
 * main revision. NULL if the cache has no such repository, or a file has its name. The caller
 * frees it. */
char *wfs_hub_find(const char *id);
/* The same in CACHE, whatever the working directory holds. */
char *wfs_hub_find_in(const char *cache, const char *id);
/* The id that stands for PATH, if that lies in a main revision of any such cache; else NULL. The
 * caller frees it. */
char *wfs_hub_id_of(const char *path);
/* If ERROR says that nothing is at PATH, and that looks like an id, adds how to ask the Hub for it.
 * Returns the error's negated code. */
int wfs_hub_suggest(const char *path, wfs_error *error);
