/* Bringing a model from a URL into a local directory, for programs that need its files. */
#ifndef WEIGHTFS_FETCH_H
#define WEIGHTFS_FETCH_H

#include <weightfs/checkpoint.h>

/* Leaves out the checkpoint's own files, which gives the configuration and the tokenizer. */
#define WFS_FETCH_SMALL_FILES 1u

/* Fetches the checkpoint that URL stands for, or each of a pipeline's, and the small files beside
 * it. What an earlier call has brought, even in part, is not fetched again. PROGRESS may be NULL;
 * its total is 0 until the files have been chosen.
 *
 * DIRECTORY receives the local counterpart of URL, or of its directory if URL names a file. For the
 * Hub, that lies in huggingface_hub's cache. PINNED, unless it is NULL, receives what to open for
 * the same weights: for the Hub a path with the commit, and otherwise URL itself, with any
 * password. The caller frees both with free(). */
WFS_API int wfs_fetch(const char *url, unsigned flags, wfs_progress progress, void *context,
                      char **directory, char **pinned, wfs_error *error);

/* The names of the files and directories in the directory at URL. Each is ended by a NUL, and an
 * empty name ends the list. ENOTSUP for a web server. The caller frees it with free(). */
WFS_API char *wfs_list_url(const char *url, wfs_error *error);

#endif
