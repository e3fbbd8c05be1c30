/* Slabs: memory that tensors lie in, and that the caller owns.
 *
 * A slab is new memory to copy tensors into, or a mapping of a checkpoint's file. It outlives the
 * checkpoint. A forked child must leave alone an inherited slab on a GPU. */
#ifndef WEIGHTFS_SLAB_H
#define WEIGHTFS_SLAB_H

#include <weightfs/checkpoint.h>

typedef struct wfs_slab wfs_slab;

/* SIZE bytes on DEVICE, which is "cpu", "cuda" or "cuda:N". Host memory is zeroed, and lies on huge
 * pages where it can. GPU memory belongs to the primary context, as that of cudaMalloc does. */
WFS_API wfs_slab *wfs_slab_new(const char *device, uint64_t size, wfs_error *error);

/* In place of a file's number: the tensor has to be decoded or gathered, so only a copy has it. */
#define WFS_NO_FILE UINT64_MAX

/* Where a tensor's bytes are stored. OFFSET need not be a multiple of the element's size. */
typedef struct wfs_tensor_origin {
    uint64_t file; /* a number for wfs_slab_map, or WFS_NO_FILE */
    uint64_t offset;
} wfs_tensor_origin;

/* Fills ORIGIN for tensor number INDEX. */
WFS_API int wfs_checkpoint_origin(wfs_checkpoint *checkpoint, size_t index,
                                  wfs_tensor_origin *origin, wfs_error *error);
/* Maps the whole of the checkpoint's file number FILE, copy-on-write: a write never reaches the
 * file. As with any mapping, the bytes change if the file is overwritten, and touching those that
 * a truncation took raises SIGBUS. */
WFS_API wfs_slab *wfs_slab_map(wfs_checkpoint *checkpoint, uint64_t file, wfs_error *error);

/* NULL if the size is 0. */
WFS_API void *wfs_slab_data(const wfs_slab *slab);
WFS_API uint64_t wfs_slab_size(const wfs_slab *slab);
/* On a GPU, the caller finishes its own work on the slab first. SLAB may be NULL. */
WFS_API void wfs_slab_free(wfs_slab *slab);

#endif
