/* What a build without the CUDA Toolkit has in place of the GPU: every way in gives ENODEV. */
#include "backend/cuda/gpu.h"

static int refuse(wfs_error *error)
{
    return wfs_fail(
        error, ENODEV,
        "no GPU: weightfs was built without CUDA; install the CUDA Toolkit and build it "
        "again");
}

wfs_backend *wfs_cuda_backend_new(const wfs_device *device, const wfs_settings *settings,
                                  wfs_account account, wfs_error *error)
{
    refuse(error);
    return NULL;
}

void wfs_gpu_block_clear(wfs_gpu_block *block)
{
    *block = (wfs_gpu_block){0};
}

#define REFUSED(name, ...)                                                                         \
    int name(__VA_ARGS__, wfs_error *error)                                                        \
    {                                                                                              \
        return refuse(error);                                                                      \
    }

REFUSED(wfs_gpu_identify, int ordinal, wfs_device *device)
REFUSED(wfs_gpu_locate, uint64_t address, wfs_gpu_allocation *allocation)
REFUSED(wfs_gpu_check_pageable, uint64_t address)
REFUSED(wfs_gpu_await_stream, uint64_t to, uint64_t length, void *stream, wfs_device *device)
REFUSED(wfs_gpu_reserve, const wfs_device *device, uint64_t size, wfs_gpu_block *block)
REFUSED(wfs_gpu_import, wfs_gpu_block *block, int fd, uint64_t size, bool is_writable)
REFUSED(wfs_gpu_protect, const wfs_gpu_block *block, bool was_written)
REFUSED(wfs_gpu_allocate, const wfs_device *device, uint64_t size, wfs_gpu_block *block)
REFUSED(wfs_gpu_read, const wfs_gpu_block *block, uint64_t offset, void *to, uint64_t length)
REFUSED(wfs_gpu_set, const wfs_gpu_block *block, uint8_t value)
REFUSED(wfs_gpu_link_speed, const wfs_gpu_block *block, double *speed)
REFUSED(wfs_gpu_model, const wfs_device *device, char *name, size_t size)
