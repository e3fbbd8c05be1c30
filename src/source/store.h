/* A store is a tree of directories, each of which can be listed, and asked about a name. Discovery
 * and the formats reach every file through one, and make no system call on a path themselves.
 *
 * NULL is this machine's store, whose real paths start with a slash. Any other has a root, such as
 * "s3://bucket", and its real paths are the root and "/NAME" for each level below. They serve as
 * names in messages. No name leads out of a store, so a file's content can reach only its own.
 *
 * A store is reference-counted and safe to share between threads. */
#pragma once

#include "source/local_directory.h"
#include "source/source.h"

typedef struct wfs_store wfs_store;

/* What a kind of store supplies. SELF is its own state. BELOW is a path from the root without a
 * slash at either end, and without "." or ".."; "" is the root. Several threads may call at once,
 * and a call that waits polls wfs_is_interrupted. Each listed name is looked at in turn, so a slow
 * kind answers those looks from its listing. */
typedef struct wfs_store_kind {
    /* Appends the directory's names, each ended by a NUL. -ENOTSUP if it can only be asked. */
    int (*list)(void *self, const char *below, wfs_text *names, wfs_error *error);
    /* Sets the `mode`, and for a file the `stamp`; -ENOENT if there is none. ENTRY comes with this
     * process's user and group. */
    int (*look)(void *self, const char *below, wfs_file_status *entry, wfs_error *error);
    /* A new source for the version STAMP of a file, under the name PATH. SELF outlasts it. */
    wfs_source *(*source)(void *self, const char *below, const char *path, const wfs_stamp *stamp,
                          wfs_error *error);
    void (*free)(void *self);
    /* For wfs_store_forget. May be NULL. */
    void (*forget)(void *self);
} wfs_store_kind;

/* ROOT is "SCHEME://NAME" with no slash at its end, and must hold no password, token or signature.
 * It takes over SELF even on failure. NULL when memory runs out, which must not be taken for the
 * local store. */
wfs_store *wfs_store_new(const wfs_store_kind *kind, void *self, const char *root);
wfs_store *wfs_store_ref(wfs_store *store);
void wfs_store_unref(wfs_store *store);
WFS_DEFINE_AUTOPTR(wfs_store, wfs_store_unref)
/* Its SELF, if STORE is of that KIND; else NULL. */
void *wfs_store_self(const wfs_store *store, const wfs_store_kind *kind);

/* Makes the next look at each file ask anew, in a store that remembers its answers. */
void wfs_store_forget(wfs_store *store);
/* Appends the names in the real path DIRECTORY to NAMES, each ended by a NUL. */
int wfs_store_list(wfs_store *store, const char *directory, wfs_text *names, wfs_error *error);
/* Looks at the relative path NAME below the real path DIRECTORY. REAL receives the target's real
 * path. BOUNDS and REAL may be NULL. A name that leads out of the store gives EACCES. */
wfs_file_status wfs_store_look(wfs_store *store, const char *directory, const char *name,
                               const wfs_bounds *bounds, char real[PATH_MAX]);
/* Sets ERROR to why a look at PATH gave the error CODE, in the store's own words. */
int wfs_store_explain(wfs_store *store, const char *path, int code, wfs_error *error);
/* The path of NAME below the real path DIRECTORY, which the caller frees; NULL when memory runs
 * out. */
char *wfs_store_path(const wfs_store *store, const char *directory, const char *name);

/* The version of PATH that a look has found. */
wfs_source *wfs_store_source(wfs_store *store, const char *path, const wfs_stamp *stamp,
                             wfs_error *error);
/* Where the files beside SOURCE are found. Borrowed. */
wfs_store *wfs_store_of(const wfs_source *source);
/* The regular file that PATH names now. */
wfs_source *wfs_store_find(wfs_store *store, const char *path, wfs_error *error);
/* Follows a PATH as a user gives it. Sets REAL, and returns the target's mode or a negated errno.
 */
int wfs_store_resolve(wfs_store *store, const char *path, char real[PATH_MAX], wfs_error *error);
