/* The kernels, each loaded when a GPU first needs it. */
#pragma once

#include "backend/cuda/backend.h"

/* NULL with a driver that is older than the toolkit, which cannot compile the kernel's PTX. */
CUfunction wfs_kernel_load(wfs_gpu *gpu, wfs_kernel_name name);
void wfs_kernels_unload(wfs_gpu *gpu);
