/* The header of an .npy file, read and written, and the dtypes that NumPy has. */
#pragma once

#include "base/slice.h"
#include "format/manifest.h"

#define WFS_NPY_MAGIC "\x93NUMPY"
/* Where the data starts in a file that we generate: on a page, so that a mapping of it is too. */
#define WFS_NPY_DATA_START 4096

typedef struct wfs_npy_header {
    wfs_slice descr; /* such as "<f4"; points into the text */
    bool structured;
    bool fortran_order;
    uint64_t shape[WFS_MAX_RANK + 1]; /* one too many shows as rank WFS_MAX_RANK + 1 */
    size_t rank;
} wfs_npy_header;

/* Parses the Python literal that follows the length. False if it is not what NumPy writes. */
bool wfs_npy_parse(wfs_slice text, wfs_npy_header *header);
/* The dtype of a descr without its byte order, such as "f4". */
wfs_dtype wfs_npy_dtype(wfs_slice code);

/* Whether tensors of DTYPE appear under npy/, as they are or widened. */
bool wfs_npy_serves(wfs_dtype dtype);
bool wfs_npy_serves_tensor(const wfs_manifest_tensor *stored);
/* The size and the layout of the .npy file of a tensor that is served. */
uint64_t wfs_npy_size(const wfs_manifest_tensor *stored);
int wfs_npy_layout(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                   wfs_layout *layout, wfs_error *error);
