/* A transfer with packed tensors, as one of plain bytes and the jobs that decode them. No CUDA.
 *
 * Blocks go, as the file has them, round a ring in the GPU's memory. All else goes where it would
 * have gone. So packed bytes travel by either path, like any others. */
#pragma once

#include "backend/cuda/unpack/unpack_kernel.h"
#include "base/size.h"
#include "layout/transfer.h"

/* What is dealt out, registered or travelling has its place in it. */
#define WFS_UNPACK_RING (248 * WFS_MIB)

typedef struct wfs_unpack_step {
    wfs_unpack_job job;
    uint64_t offset; /* of its result, in the given layout */
    uint64_t start;  /* of its block, in the carried one */
    uint64_t needs;  /* the carried bytes before this */
} wfs_unpack_step;

/* Zero may be cleared. */
typedef struct wfs_unpack_plan {
    wfs_transfer carried; /* its layout borrows all but the ranges */
    wfs_unpack_step *steps;
    size_t count;
    size_t capacity;
} wfs_unpack_plan;

void wfs_unpack_plan_clear(wfs_unpack_plan *plan);
/* Whether enough of what is left of TRANSFER could be decoded on the GPU. */
bool wfs_unpack_is_worthwhile(const wfs_transfer *transfer);
/* For what is left of TRANSFER, whose sources are held, and a ring at the address RING. */
int wfs_unpack_plan_make(wfs_unpack_plan *plan, const wfs_transfer *transfer, uint64_t ring,
                         wfs_error *error);
/* How far the carried bytes may be sent while STEP, and those after it, are still to be done. */
uint64_t wfs_unpack_plan_limit(const wfs_unpack_plan *plan, size_t step);
/* The `done` of the given transfer, after that of the carried one and the STEPS that it allows. */
uint64_t wfs_unpack_plan_done(const wfs_unpack_plan *plan, size_t steps);
