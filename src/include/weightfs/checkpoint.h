/* Listing a checkpoint and copying its tensors to host or GPU memory, with or without a mount.
 *
 * Engines and checkpoints are safe to share between threads. A forked child may make its own, but
 * must leave alone an inherited one that has used a GPU, or that another thread was using. */
#ifndef WEIGHTFS_CHECKPOINT_H
#define WEIGHTFS_CHECKPOINT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <weightfs/error.h>

/* The settings and staging buffers of the copies that run in this process. */
typedef struct wfs_engine wfs_engine;
typedef struct wfs_checkpoint wfs_checkpoint;

/* The library's release, such as "0.1.0". */
WFS_API const char *wfs_version(void);

/* OPTIONS is NULL or a list like the daemon's -o: "threads=8,io=direct". */
WFS_API wfs_engine *wfs_engine_new(const char *options, wfs_error *error);
/* Checkpoints that were opened with the engine keep it alive. */
WFS_API void wfs_engine_unref(wfs_engine *engine);

#define WFS_HEADROOM_NONE UINT64_MAX

/* The bytes that may still be taken on DEVICE ("cuda:0" or "cpu"): its limit, less what is active
 * and what is mapped. WFS_HEADROOM_NONE where there is no such GPU. */
WFS_API uint64_t wfs_engine_headroom(wfs_engine *engine, const char *device);

/* Opens PATH: a checkpoint file, one of its shards, its index, a directory that holds one model, or
 * any of those inside a mount or at a URL. ENGINE may be NULL for one of its own with the default
 * options. */
WFS_API wfs_checkpoint *wfs_checkpoint_open(wfs_engine *engine, const char *path, wfs_error *error);
WFS_API void wfs_checkpoint_close(wfs_checkpoint *checkpoint);

/* A tensor's name, which may contain NUL and need not end in it. */
typedef struct wfs_name {
    const char *bytes;
    size_t length;
} wfs_name;

/* Like wfs_checkpoint_open, but sooner for a caller that will only copy. If COUNT is not 0, shards
 * that hold none of NAMES may stay unread: the result may then lack any other tensor, and must not
 * be attached, kept or published. */
WFS_API wfs_checkpoint *wfs_checkpoint_open_to_copy(wfs_engine *engine, const char *path,
                                                    const wfs_name *names, size_t count,
                                                    wfs_error *error);

/* What the path that was opened led to, such as the one model in a directory. Opening it gives the
 * same checkpoint. Owned by the checkpoint. */
WFS_API const char *wfs_checkpoint_path(const wfs_checkpoint *checkpoint);
/* Whether that lies in a mount. */
WFS_API bool wfs_checkpoint_in_mount(const wfs_checkpoint *checkpoint);

/* Every layout_offset is a multiple of this. */
#define WFS_LAYOUT_ALIGNMENT 256

/* Owned by the checkpoint. Later releases may add members at the end. */
typedef struct wfs_tensor {
    const char *name; /* NUL-terminated, though it may also contain NUL */
    size_t name_length;
    const char *dtype;
    const uint64_t *shape;
    size_t rank;
    uint64_t size;          /* in bytes */
    uint64_t layout_offset; /* its place in a copy of the whole checkpoint */
} wfs_tensor;

WFS_API size_t wfs_checkpoint_count(const wfs_checkpoint *checkpoint);
/* NULL past the last one. Layout offsets never decrease with INDEX. */
WFS_API const wfs_tensor *wfs_checkpoint_tensor(const wfs_checkpoint *checkpoint, size_t index);
/* The index of the tensor called NAME, or -1. */
WFS_API int64_t wfs_checkpoint_find(const wfs_checkpoint *checkpoint, const char *name,
                                    size_t name_length);
/* The size of a copy of the whole checkpoint. */
WFS_API uint64_t wfs_checkpoint_layout_size(const wfs_checkpoint *checkpoint);
/* Warning number INDEX about tensor data that the files hold but the checkpoint lacks, or NULL past
 * the last one. Owned by the checkpoint. */
WFS_API const char *wfs_checkpoint_omission(const wfs_checkpoint *checkpoint, size_t index);
/* The document that a mount shows under meta/. The caller frees it with free(). */
WFS_API char *wfs_checkpoint_json(wfs_checkpoint *checkpoint, wfs_error *error);
/* The same for the checkpoint at PATH, even if it is too damaged to open: the member "error" then
 * says how. */
WFS_API char *wfs_path_json(const char *path, wfs_error *error);

/* In place of a tensor's index: the whole checkpoint, with zeros between the tensors. */
#define WFS_LAYOUT UINT64_MAX

/* LENGTH bytes from OFFSET in a tensor (or in WFS_LAYOUT), and the address that they go to. */
typedef struct wfs_piece {
    uint64_t tensor;
    uint64_t offset;
    uint64_t length;
    void *to;
} wfs_piece;

/* Called on the calling thread about once a second, or more often. A result other than 0 stops the
 * work, which then fails with ECANCELED. */
typedef int (*wfs_progress)(void *context, uint64_t done, uint64_t total);

/* Sets the calling thread's callback for the functions that take none, such as opening. They call
 * it only while they wait for a URL, with a TOTAL of 0. PROGRESS may be NULL, as it is at first. */
WFS_API void wfs_when_waiting(wfs_progress progress, void *context);

/* Both return once every byte has arrived; PROGRESS may be NULL. After a failure the destinations
 * hold unspecified bytes, and nothing else was written. */
WFS_API int wfs_copy_to_host(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                             wfs_progress progress, void *context, wfs_error *error);
/* Every destination is memory of one GPU, on which the caller has finished its own work. */
WFS_API int wfs_copy_to_gpu(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                            wfs_progress progress, void *context, wfs_error *error);

/* Stands in for cudaMemcpyAsync where FROM lies in a mapping of a checkpoint's file, inside a mount
 * or outside. It follows the work on STREAM, a cudaStream_t of the current context, and returns
 * once every byte has arrived. ENOTSUP, with the reason, if it would not be faster, or cannot prove
 * that the result is the same. After any failure, make the copy yourself. */
WFS_API int wfs_copy_from_mapping(wfs_engine *engine, void *to, const void *from, uint64_t length,
                                  void *stream, wfs_error *error);
/* Finds where a copy of the whole checkpoint has the LENGTH bytes at FROM, which lie in one tensor
 * of a mapping of one of its files. ENOTSUP, with the reason, if it cannot prove that they are
 * equal. */
WFS_API int wfs_checkpoint_find_mapped(wfs_checkpoint *checkpoint, const void *from,
                                       uint64_t length, uint64_t *layout_offset, wfs_error *error);

#endif
