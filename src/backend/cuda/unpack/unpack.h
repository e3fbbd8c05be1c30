/* Copies whose packed blocks cross the link as they are, and are decoded on the GPU. */
#pragma once

#include "backend/cuda/upload/upload.h"

/* Runs a transfer from its `done`, as wfs_backend's copy does. Without the kernel, or without room
 * for the ring, the processor decodes. */
int wfs_unpack_and_send(wfs_uploader *uploader, wfs_transfer *transfer,
                        const wfs_progress_hook *progress, wfs_error *error);
