/* A source is one version of a file, wherever that lies: a size, an opaque version, reads that give
 * that version or fail, and, only if it has one, a descriptor for the fast paths.
 *
 * A local file is one kind of source (local_file.h). Any other supplies a wfs_source_kind, and gets
 * every format, view and back end with it. Code outside this folder never asks for the kind: it
 * reads, and uses a descriptor where there is one.
 *
 * A source is reference-counted and safe to share between threads. It has a descriptor only while
 * it is held, so thousands of them fit under a small descriptor limit. */
#pragma once

#include <sys/uio.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "source/local_file.h"

typedef struct wfs_source wfs_source;

/* What a kind of source supplies. SELF is its own state. Several threads may call at once, but
 * `open` and `close` take turns, and every read lies between them. A call that waits polls
 * wfs_is_interrupted (interrupt.h). */
typedef struct wfs_source_kind {
    /* Each read waits long, so many should be made at once. */
    bool has_high_latency;
    /* No read waits for a disk. */
    bool is_memory;
    /* Fills all of VECTORS, which it may overwrite, with bytes of this version, or fails. The
     * source is held, and the bytes lie within its size and are not none. */
    int (*read)(void *self, uint64_t offset, struct iovec *vectors, size_t count, wfs_error *error);
    /* Whether the name still stands for this version; -ESTALE if not. */
    int (*check)(void *self, wfs_error *error);
    void (*free)(void *self);

    /* The rest may be NULL. These two are called for the first hold and the last release. */
    int (*open)(void *self, wfs_error *error);
    void (*close)(void *self);
    /* These bytes will be read, after those announced before. It never waits. What has not been
     * read by `close` is not wanted any more. */
    void (*announce)(void *self, uint64_t offset, uint64_t length);
    /* A new descriptor of a regular file that has the whole content and is not written again; or -1
     * if there is none yet. It fetches nothing, and is asked after each `open`. */
    int (*find_whole)(void *self);
    /* The same, fetching what is missing; or a negated errno. Without it, or if it gives -ENOTSUP,
     * the content is read into memory. */
    int (*fetch_whole)(void *self, wfs_error *error);
} wfs_source_kind;

/* A source of any KIND. It takes over SELF even on failure, which is NULL. PATH goes into messages
 * and views, so it must hold no password, token or signature. */
wfs_source *wfs_source_of_kind(const wfs_source_kind *kind, void *self, const char *path,
                               const wfs_stamp *stamp);
/* The version of the local file PATH that STAMP describes. Opens nothing. NULL when memory runs
 * out. */
wfs_source *wfs_source_new(const char *path, const wfs_stamp *stamp);
/* The same, held for good through FD, which it takes over even on failure. */
wfs_source *wfs_source_adopt(const char *path, const wfs_stamp *stamp, int fd);
/* The regular local file that PATH names now. */
wfs_source *wfs_source_find(const char *path, wfs_error *error);
/* The same for FILE in an open DIRECTORY, which stays open while the source is used. A mount's
 * tensor files are reached so, since their directory's descriptor keeps to one version. */
wfs_source *wfs_source_find_at(int directory, const char *directory_path, const char *file,
                               wfs_error *error);
wfs_source *wfs_source_ref(wfs_source *source);
void wfs_source_unref(wfs_source *source);
WFS_DEFINE_AUTOPTR(wfs_source, wfs_source_unref)
/* Whether the caller's reference is not the only one. */
bool wfs_source_is_shared(const wfs_source *source);
/* For store.c, before the source is shared: it keeps OWNER, and gives that to RELEASE at its end.
 */
void wfs_source_set_owner(wfs_source *source, void *owner, void (*release)(void *owner));
void *wfs_source_owner(const wfs_source *source);

/* Its name in messages. Only a local file can be opened by that. */
const char *wfs_source_path(const wfs_source *source);
const wfs_stamp *wfs_source_stamp(const wfs_source *source);
uint64_t wfs_source_size(const wfs_source *source);
bool wfs_source_has_high_latency(const wfs_source *source);

/* Keeps the source open until the matching release; -ESTALE if its name now stands for another
 * version. */
int wfs_source_hold(wfs_source *source, wfs_error *error);
void wfs_source_release(wfs_source *source);

/* Whether the name still stands for this version; -ESTALE if not. */
int wfs_source_check_path(wfs_source *source, wfs_error *error);
/* Whether what was read through a held source's descriptor is right; -EIO if the file has changed.
 */
int wfs_source_verify(wfs_source *source, wfs_error *error);

/* Reads exactly LENGTH bytes of this version, or fails. Holds the source meanwhile. */
int wfs_source_read(wfs_source *source, uint64_t offset, void *to, size_t length, wfs_error *error);
/* The same into several places. Overwrites VECTORS. */
int wfs_source_readv(wfs_source *source, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error);
/* Says that these bytes will be read, after those announced before. It counts while the source is
 * held. */
void wfs_source_announce(wfs_source *source, uint64_t offset, uint64_t length);

/* The rest is for a source that the caller holds. */

/* If it is a file on a mount that is slow to seek, and is not in the page cache, it is read in
 * COUNT streams (streams.h) until the last release. It has high latency then, and takes
 * announcements. */
int wfs_source_stream(wfs_source *source, unsigned count, wfs_error *error);
/* A descriptor with the whole content, borrowed until the release; or -1, which is no error. */
int wfs_source_descriptor(const wfs_source *source);
/* The same for a caller that cannot do without: the content is fetched if need be. Returns the
 * descriptor or a negated errno. */
int wfs_source_fetch(wfs_source *source, wfs_error *error);
/* Verifies the descriptor's file, and gives the STAMP by which another process would know it now.
 */
int wfs_source_present_stamp(wfs_source *source, wfs_stamp *stamp, wfs_error *error);
/* Borrowed. NULL unless it is a local file that has been held, and is watched. */
wfs_watch *wfs_source_watch(wfs_source *source);
/* Whether others may write to it, as to a local file, so that it may be unfinished. */
bool wfs_source_is_local(const wfs_source *source);

/* Reads past the page cache: at least LENGTH bytes, into room for LENGTH rounded up. -ENOTSUP, with
 * ERROR untouched, where the source or its file system does not offer that. */
int wfs_source_read_direct(wfs_source *source, uint64_t offset, void *to, size_t length,
                           wfs_error *error);
/* Whether a sample of these bytes is in the page cache. True for memory, and where the kernel
 * does not tell; else false without a descriptor. */
bool wfs_source_is_cached(wfs_source *source, uint64_t offset, uint64_t length);
