/* One version of a file on this machine, and the reads that notice when it is no longer that
 * version. It is the whole of a local source, and the fetched copy of any other. Only source.c
 * calls this, and source.h says what each function promises.
 *
 * While it is open, it goes on reading the same file even if another is renamed over it. A file
 * whose ctime has moved is listed as a new version. But one that has been opened before goes on, if
 * what moved the ctime was no write: a watch says so or, without one, the file's mode, owner, links
 * or name have changed with it. */
#pragma once

#include <sys/uio.h>

#include "base/error.h"
#include "os/watch.h"
#include "source/stamp.h"

/* O_DIRECT wants offsets, lengths and addresses in multiples of this on every common device. */
#define WFS_DIRECT_ALIGNMENT 4096

typedef struct wfs_local_file wfs_local_file;

/* Both give NULL when memory runs out. NAME is for messages. The second is open, and takes over FD
 * even on failure. */
wfs_local_file *wfs_local_file_new(const char *path, const char *name, const wfs_stamp *stamp);
wfs_local_file *wfs_local_file_adopt(const char *path, const wfs_stamp *stamp, int fd);
void wfs_local_file_free(wfs_local_file *file);
int wfs_local_file_check_path(wfs_local_file *file, wfs_error *error);
wfs_watch *wfs_local_file_watch(wfs_local_file *file);

/* The caller keeps these two apart from each other, and from the rest, which need an open file. */
int wfs_local_file_open(wfs_local_file *file, wfs_error *error);
void wfs_local_file_close(wfs_local_file *file);

int wfs_local_file_descriptor(const wfs_local_file *file);
int wfs_local_file_verify(wfs_local_file *file, wfs_error *error);
int wfs_local_file_present_stamp(wfs_local_file *file, wfs_stamp *stamp, wfs_error *error);
int wfs_local_file_read(wfs_local_file *file, uint64_t offset, struct iovec *vectors, size_t count,
                        wfs_error *error);
int wfs_local_file_read_direct(wfs_local_file *file, uint64_t offset, void *to, size_t length,
                               wfs_error *error);
bool wfs_local_file_is_cached(wfs_local_file *file, uint64_t offset, uint64_t length);
/* Whether a sample of the whole file is in the page cache, and the kernel does tell. */
bool wfs_local_file_is_surely_cached(wfs_local_file *file);
