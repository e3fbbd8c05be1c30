/* The GPU allocations that a list of pieces goes to. */
#pragma once

#include "backend/cuda/gpu.h"
#include "format/manifest.h"

/* Adds PIECES of MANIFEST to TRANSFER, split where their allocations end, and sets DEVICE unless
 * all are empty. EINVAL unless every piece lies wholly in memory of one and the same GPU. */
int wfs_send_pieces_to_gpu(const wfs_manifest *manifest, const wfs_piece *pieces, size_t count,
                           wfs_transfer *transfer, wfs_device *device, wfs_error *error);
