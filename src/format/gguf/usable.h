/* What llama.cpp asks of a GGUF, beyond what the format can hold. */
#pragma once

#include "format/manifest.h"

#define WFS_GGUF_ALIGNMENT_KEY "general.alignment"
#define WFS_GGUF_FILE_TYPE_KEY "general.file_type"

/* Fails, with the cure, if llama.cpp would refuse MANIFEST as a GGUF or abort on it. */
int wfs_gguf_check_usable(const wfs_manifest *manifest, wfs_error *error);
/* Whether llama.cpp's converter leaves such a tensor in F32, whatever type it is asked for. */
bool wfs_gguf_keeps_float32(const wfs_manifest_tensor *stored);

/* Weighs a model's matrices by type. Zero has none. */
typedef struct wfs_type_shares {
    uint64_t elements[WFS_DTYPE_COUNT];
} wfs_type_shares;

void wfs_type_shares_add(wfs_type_shares *shares, const wfs_manifest_tensor *stored);
/* The type that most elements have. F32 only if all have it, and else WFS_DTYPE_UNKNOWN. */
wfs_dtype wfs_type_shares_main(const wfs_type_shares *shares);
/* The JSON of the file type for that main DTYPE. NULL for a block type, which several share. */
const char *wfs_gguf_file_type(wfs_dtype dtype);
