#include "backend/cuda/kernels.h"

#include "backend/cuda/copy_kernel.h"
#include "backend/cuda/unpack_kernel.h"

extern const unsigned char wfs_copy_kernel_image[];
extern const unsigned char wfs_unpack_kernel_image[];

static const struct {
    const unsigned char *image;
    const char *symbol;
} known[WFS_KERNEL_COUNT] = {
    [WFS_COPY_KERNEL] = {wfs_copy_kernel_image, WFS_KERNEL_NAME},
    [WFS_UNPACK_KERNEL] = {wfs_unpack_kernel_image, WFS_UNPACK_NAME},
};

CUfunction wfs_kernel_load(wfs_gpu *gpu, wfs_kernel_name name)
{
    wfs_kernel *kernel = &gpu->kernels[name];
    WFS_LOCK(&gpu->lock);
    if (!kernel->was_tried &&
        (gpu->cu->ModuleLoadData(&kernel->module, known[name].image) != CUDA_SUCCESS ||
         gpu->cu->ModuleGetFunction(&kernel->function, kernel->module, known[name].symbol) !=
             CUDA_SUCCESS))
        kernel->function = NULL;
    kernel->was_tried = true;
    return kernel->function;
}

void wfs_kernels_unload(wfs_gpu *gpu)
{
    for (size_t i = 0; i < WFS_KERNEL_COUNT; i++)
        if (gpu->kernels[i].module)
            gpu->cu->ModuleUnload(gpu->kernels[i].module);
}
