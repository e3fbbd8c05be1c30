/* The side context: a second CUDA context on a GPU, for the calls that would hold up the program.
 *
 * To unregister pages, free memory or load a kernel, the driver waits for all of a context's work,
 * and lets no thread launch more meanwhile. A kernel that waits for a later launch, as collectives
 * do, then never ends. So those calls are made in a context that has none of the program's work.
 * Pages that are registered there can be read by every context, so copies stay on the primary one.
 *
 * A context takes a tenth of a second to make, and some hundred MiB of the GPU. So it is made only
 * for a load that repays that, and a thread destroys it soon after its last use. Destroying waits
 * for the program's kernels too, but holds up only allocations. The making needs a processor to
 * itself, and the load may stage on the others meanwhile.
 *
 * There is one for each GPU, whatever the number of engines, and one lock guards them all. */
#pragma once

#include "backend/cuda/driver/driver.h"

typedef struct wfs_side wfs_side;

typedef enum wfs_kernel_number {
    WFS_COPY_KERNEL,
    WFS_UNPACK_KERNEL,
    WFS_KERNEL_COUNT,
} wfs_kernel_number;

typedef struct wfs_kernel {
    wfs_kernel_number number;
    const unsigned char *image; /* a fat binary */
    const char *symbol;
} wfs_kernel;

/* That of DEVICE, which lasts as long as the process; NULL if memory runs out. A process that runs
 * no program's kernels says that it OWNS_GPU, and the primary context then serves. */
wfs_side *wfs_side_of(const wfs_cuda *cu, CUdevice device, bool owns_gpu);

/* No side context begins to be destroyed between these. The functions below need such a hold. */
void wfs_sides_hold(void);
void wfs_sides_release(void);

/* If so, it stays so for the rest of the hold. */
bool wfs_side_is_ready(const wfs_side *side);
/* Has it made if need be, and waits a bounded time for that. Returns whether it is ready. The GPU's
 * primary context is current. */
bool wfs_side_await(wfs_side *side);
/* The same without waiting. Returns whether it is being made. */
bool wfs_side_request(wfs_side *side);
bool wfs_side_is_coming(const wfs_side *side);
/* False while pinning or allocating would wait for the program's kernels. */
bool wfs_sides_allow_allocation(void);

/* The context of one that has been ready during this hold. */
CUcontext wfs_side_context(const wfs_side *side);
/* Makes that current. */
wfs_cuda_visit wfs_side_visit(const wfs_side *side);
/* A kernel of that context, loaded on first use. NULL if the driver is too old for it, or if that
 * context cannot reach the memory at DESTINATION. */
CUfunction wfs_side_kernel(wfs_side *side, const wfs_kernel *kernel, uint64_t destination);
