/* A parsed checkpoint: which tensors it holds and where their bytes are.
 *
 * A manifest is immutable and reference-counted, so any thread reads it without a lock. It owns
 * everything that its members point to. */
#pragma once

#include <weightfs/checkpoint.h>
#include <weightfs/ioctl.h>

#include "base/hash.h"
#include "base/pool.h"
#include "base/text.h"
#include "core/dtype.h"
#include "core/transfer.h"

/* What cudaMalloc promises, so that kernels treat a tensor in a layout like any other. */
#define WFS_LAYOUT_ALIGNMENT 256

#define WFS_MAX_DTYPE_NAME 63

typedef struct wfs_manifest_tensor {
    wfs_tensor info;            /* as the library shows it */
    const char *file;           /* its name under tensors/ */
    const wfs_decoder *decoder; /* NULL for a plain copy */
    uint64_t source_offset;     /* of a plain copy; else just its place in the order of data */
    uint32_t source;
    uint16_t dtype;        /* a wfs_dtype */
    bool made_up_name : 1; /* joined from keys, so it gives way if another tensor has that name */
    bool numpy_dtype : 1;  /* its dtype is NumPy's own name for a type that we have no name for */
    bool in_subtree : 1;
} wfs_manifest_tensor;

typedef struct wfs_metadatum {
    const char *key;
    size_t key_length;
    const char *json; /* the value, as valid JSON without control characters */
} wfs_metadatum;

typedef struct wfs_manifest {
    wfs_refs refs;
    const char *format;
    uint64_t version;
    uint64_t layout_size;
    bool irregular;      /* served, but the format's reference reader would refuse it */
    bool training_state; /* an optimizer's, by its content */
    const char *subtree; /* the one key at the top of a pickle that holds the model, or NULL */
    wfs_manifest_tensor *tensors; /* shard by shard, each in the order of its data */
    size_t tensor_count;
    wfs_source **sources;
    size_t source_count;
    wfs_source *index; /* or NULL */
    wfs_metadatum *metadata;
    size_t metadata_count;
    char **warnings;
    size_t warning_count;
    char **omissions; /* the warnings that are about tensor data which is not served */
    size_t omission_count;
    wfs_table by_name;
    wfs_table by_file; /* need not hold a file name that is the tensor's name itself */
    wfs_pool pool;
} wfs_manifest;

wfs_manifest *wfs_manifest_new(uint64_t version);
wfs_manifest *wfs_manifest_ref(wfs_manifest *manifest);
void wfs_manifest_unref(wfs_manifest *manifest);
WFS_DEFINE_AUTOPTR(wfs_manifest, wfs_manifest_unref)

/* The tensor that has this name under tensors/, or WFS_ABSENT. */
uint32_t wfs_manifest_find_file(const wfs_manifest *manifest, const char *file, size_t length);
/* -ESTALE unless every path of the manifest still names the version that was parsed. */
int wfs_manifest_check_paths(const wfs_manifest *manifest, wfs_error *error);

/* Appends LENGTH bytes from OFFSET in STORED to LAYOUT, at AT. */
int wfs_manifest_place(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                       uint64_t offset, uint64_t length, wfs_layout *layout, uint64_t at,
                       wfs_error *error);
/* The same for all of STORED as float32, at the end of LAYOUT. Its dtype is one that widens. */
int wfs_manifest_place_widened(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                               wfs_layout *layout, wfs_error *error);
uint64_t wfs_widened_size(const wfs_manifest_tensor *stored);
/* Whether the bytes lie inside tensor number TENSOR, or inside WFS_LAYOUT. */
int wfs_manifest_check_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                             uint64_t length, wfs_error *error);
/* Appends those bytes to the end of LAYOUT. */
int wfs_manifest_add_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                           uint64_t length, wfs_layout *layout, wfs_error *error);
/* The same for a transfer, in which PIECE goes to its address, in the allocation BUFFER. */
int wfs_manifest_send_piece(const wfs_manifest *manifest, const wfs_piece *piece, uint64_t buffer,
                            wfs_transfer *transfer, wfs_error *error);
/* The layout of a resident copy. */
int wfs_manifest_whole(const wfs_manifest *manifest, wfs_layout *layout, wfs_error *error);
