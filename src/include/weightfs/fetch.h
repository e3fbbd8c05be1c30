/* Bringing a model nearer, for programs that read its files themselves: from a URL into a local
 * directory, and from there into the page cache. */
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

/* Valid during one call of a wfs_prefetch_progress. The sizes are in bytes, and are 0 until all the
 * files have been chosen. */
typedef struct wfs_prefetch_state {
    const char *models;   /* those that were found, as they were named, with ", " between them */
    const char *obstacle; /* why not all of them is read at once, or NULL */
    uint64_t size;
    uint64_t cached; /* at the start */
    uint64_t read;   /* since then */
} wfs_prefetch_state;

/* Returns non-zero to stop, which gives ECANCELED. */
typedef int (*wfs_prefetch_progress)(void *context, const wfs_prefetch_state *state);

/* Reads into the page cache what a loader is about to read. Call it on a thread of its own while
 * the program starts. For models that do not fit in the memory, it keeps ahead of whoever reads
 * them, and so lasts about as long as the load.
 *
 * Each of MODELS is a path, an id in the Hub's cache, or an hf:// URL, which is fetched first. If
 * one fails, the others are still read, and the first error is returned. ARGUMENTS is a command
 * line, of which only the words that name a local model count. Both lists end with NULL, and may be
 * NULL. So may PROGRESS, which is called on the caller's thread now and then, and at the end. */
WFS_API int wfs_prefetch(const char *const *models, const char *const *arguments,
                         wfs_prefetch_progress progress, void *context, wfs_error *error);

#endif
