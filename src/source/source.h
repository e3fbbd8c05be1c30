/* One version of a source file, and the reads that notice when it is no longer that version.
 *
 * A source is reference-counted and safe to share between threads. It has a descriptor only while
 * it is held, so thousands of them fit under a small descriptor limit; while it is held, it goes on
 * reading the same file even if another is renamed over it.
 *
 * A file whose ctime has moved is listed as a new version. But a source that has opened it before
 * goes on, if what moved the ctime was no write: a watch says so or, without one, the file's mode,
 * owner, links or name have changed with it. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "os/watch.h"

/* What tells one version of a file from another. */
typedef struct wfs_stamp {
    uint64_t device;
    uint64_t inode;
    uint64_t size;
    int64_t seconds;
    int64_t nanoseconds;
    uint64_t changed; /* the ctime in nanoseconds; if 0, a source takes the one that it finds */
} wfs_stamp;

wfs_stamp wfs_stamp_of(const struct stat *status);
bool wfs_stamp_equal(const wfs_stamp *a, const wfs_stamp *b);

typedef struct wfs_source wfs_source;

/* The version of PATH that STAMP describes. Opens nothing. NULL when memory runs out. */
wfs_source *wfs_source_new(const char *path, const wfs_stamp *stamp);
/* The same, held for good through FD, which it takes over even on failure. */
wfs_source *wfs_source_adopt(const char *path, const wfs_stamp *stamp, int fd);
/* The regular file that PATH names now. */
wfs_source *wfs_source_find(const char *path, wfs_error *error);
wfs_source *wfs_source_ref(wfs_source *source);
void wfs_source_unref(wfs_source *source);
WFS_DEFINE_AUTOPTR(wfs_source, wfs_source_unref)
/* Whether the caller's reference is not the only one. */
bool wfs_source_is_shared(const wfs_source *source);

const char *wfs_source_path(const wfs_source *source);
const wfs_stamp *wfs_source_stamp(const wfs_source *source);
uint64_t wfs_source_size(const wfs_source *source);

/* Returns the descriptor, which is borrowed until the matching release; -ESTALE if the path now
 * names another version. */
int wfs_source_hold(wfs_source *source, wfs_error *error);
void wfs_source_release(wfs_source *source);
/* That of a source which the caller holds. */
int wfs_source_descriptor(const wfs_source *source);

/* Borrowed. NULL until the source has been held. */
wfs_watch *wfs_source_watch(wfs_source *source);
/* Verifies a held source, and gives the STAMP by which another process would know it now. */
int wfs_source_present_stamp(wfs_source *source, wfs_stamp *stamp, wfs_error *error);

/* Whether the path still names this version; -ESTALE if not. */
int wfs_source_check_path(wfs_source *source, wfs_error *error);
/* Whether the held file is unchanged; -EIO if not. What was read before a good answer is right. */
int wfs_source_verify(wfs_source *source, wfs_error *error);

/* Reads exactly LENGTH bytes and verifies the file afterwards. Holds the source meanwhile. */
int wfs_source_read(wfs_source *source, uint64_t offset, void *to, size_t length, wfs_error *error);
/* The same into several places. Overwrites VECTORS. */
int wfs_source_readv(wfs_source *source, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error);

/* O_DIRECT wants offsets, lengths and addresses in multiples of this on every common device. */
#define WFS_DIRECT_ALIGNMENT 4096

/* Reads a held source past the page cache: at least LENGTH bytes, into room for LENGTH rounded up.
 * Returns 1, with no error, where the file system does not offer that. */
int wfs_source_read_direct(wfs_source *source, uint64_t offset, void *to, size_t length,
                           wfs_error *error);
/* Whether a sample of these bytes of a held source is in the page cache. True when unknown. */
bool wfs_source_is_cached(wfs_source *source, uint64_t offset, uint64_t length);
