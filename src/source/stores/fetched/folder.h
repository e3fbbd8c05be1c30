/* The folder that keeps a site's fetched files, laid out as huggingface_hub lays out a repository:
 *
 *   blobs/NAME               one version of a file, which gets that name only once it is whole
 *   snapshots/VERSION/PATH   a link to a blob
 *   refs/REVISION            the VERSION that a revision of the Hub stands for
 *
 * For the Hub it is that library's own folder, NAME is the Hub's hash and VERSION the commit. Any
 * other site's is below $XDG_CACHE_HOME/weightfs/fetched, and private to the user.
 *
 * Functions that return a path return NULL when memory runs out, and the caller frees it. */
#pragma once

#include <sys/types.h>

#include "source/cache/directory.h"
#include "source/stores/files.h"

/* Owns its first two strings. */
typedef struct wfs_folder {
    char *path; /* NULL if there is no home */
    char *locks;
    const char *commit; /* NULL unless it is the Hub's */
    const char *revision;
} wfs_folder;

void wfs_folder_clear(wfs_folder *folder);
/* For a site other than the Hub, by its ROOT. */
int wfs_folder_init(wfs_folder *folder, const char *root, wfs_error *error);

/* IDENTITY is the cache's name for this version of FILE. */
char *wfs_folder_blob(const wfs_folder *folder, const wfs_remote_file *file,
                      const wfs_digest *identity);
/* A new descriptor of a whole copy of the file BELOW the root, or -1. */
int wfs_folder_open_copy(const wfs_folder *folder, const char *below, const wfs_remote_file *file,
                         const wfs_digest *identity);

/* The lock that its fetcher holds, and the file that weightfs writes until BLOB is whole. */
char *wfs_folder_lock_of(const wfs_folder *folder, const char *blob);
char *wfs_folder_incomplete(const char *blob);
/* Whether weightfs is fetching that blob, and has written to it within the last SECONDS. */
bool wfs_folder_is_fetching(const wfs_folder *folder, const wfs_remote_file *file,
                            const wfs_digest *identity, double seconds);

/* Makes the directories above PATH. */
int wfs_folder_make_room(const wfs_folder *folder, const char *path, wfs_error *error);
/* Makes BELOW in the directory SNAPSHOT a link to BLOB, unless it is a file of SIZE bytes. */
int wfs_folder_link(const wfs_folder *folder, const char *snapshot, const char *below,
                    const char *blob, uint64_t size, wfs_error *error);
/* Makes the Hub's revision stand for its commit; with KEEPS_OLD, only if it stands for none. */
int wfs_folder_set_ref(const wfs_folder *folder, bool keeps_old, wfs_error *error);
