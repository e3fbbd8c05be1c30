/* A GPU as one engine sees it. Nothing here changes once it is open, so it needs no lock.
 *
 * Unless a function says otherwise, the GPU's primary context is current wherever one is passed. */
#pragma once

#include "backend/cuda/driver/driver.h"
#include "backend/cuda/driver/side.h"

typedef struct wfs_gpu {
    const wfs_cuda *cu;
    CUdevice device;
    CUcontext primary; /* retained, so that it and the rings in it stay between calls */
    unsigned long long context_id;
    wfs_side *side;
    wfs_settings settings;
    wfs_account account;
    bool host_tables;        /* a kernel can read any mapping of ours */
    bool is_integrated;      /* its memory is the host's */
    bool may_register_files; /* the kernel module does them no harm */
} wfs_gpu;

/* These two need no current context. GPU has its settings and its account already. */
int wfs_gpu_open(wfs_gpu *gpu, const wfs_device *device, wfs_error *error);
void wfs_gpu_close(wfs_gpu *gpu);

/* Our streams, events and pinned rings then went with the old context. */
static inline bool wfs_gpu_was_reset(const wfs_gpu *gpu)
{
    return wfs_cuda_context_id(gpu->cu) != gpu->context_id;
}
