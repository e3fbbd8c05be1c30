/* What a client process does with its own GPU memory: name it, share it, map a resident copy.
 *
 * Each call loads CUDA if need be, and leaves the thread's current context as it was. Without a
 * driver or a GPU, or in a build without CUDA, each fails with ENODEV. */
#pragma once

#include "backend/backend.h"

/* Makes no context. */
int wfs_gpu_identify(int ordinal, wfs_device *device, wfs_error *error);

typedef struct wfs_gpu_allocation {
    wfs_device device;
    uint64_t base;
    uint64_t size;
    bool has_handle; /* false for virtual-memory and pool allocations, where base and size may */
    struct wfs_ioc_buffer handle; /* cover only the mapped part that holds the address */
} wfs_gpu_allocation;

/* The allocation that holds ADDRESS; EINVAL if that is not GPU memory. */
int wfs_gpu_locate(uint64_t address, wfs_gpu_allocation *allocation, wfs_error *error);

/* For a copy in place of the caller's. Each gives ENOTSUP, with the reason, if that is better left
 * to the driver. The first checks its source. The second names the GPU of its destination, and
 * waits for the work that STREAM has been given. */
int wfs_gpu_check_pageable(uint64_t address, wfs_error *error);
int wfs_gpu_await_stream(uint64_t to, uint64_t length, void *stream, wfs_device *device,
                         wfs_error *error);

/* Memory of a GPU's primary context, which it keeps alive. Zero is no memory. */
typedef struct wfs_gpu_block {
    uint64_t address;
    uint64_t size;
    int device;
    bool is_reserved; /* it is addresses, of which the first `imported` have memory */
    uint64_t imported;
} wfs_gpu_block;

/* Addresses for a resident copy. */
int wfs_gpu_reserve(const wfs_device *device, uint64_t size, wfs_gpu_block *block,
                    wfs_error *error);
/* Maps its next SIZE bytes, from FD, which stays the caller's. Unless IS_WRITABLE, they have no
 * access yet. */
int wfs_gpu_import(wfs_gpu_block *block, int fd, uint64_t size, bool is_writable, wfs_error *error);
/* Makes them all read-only. If WAS_WRITTEN, it first waits for this process's work on the GPU. */
int wfs_gpu_protect(const wfs_gpu_block *block, bool was_written, wfs_error *error);
int wfs_gpu_allocate(const wfs_device *device, uint64_t size, wfs_gpu_block *block,
                     wfs_error *error);
void wfs_gpu_block_clear(wfs_gpu_block *block);

/* For measuring and verifying. */
int wfs_gpu_read(const wfs_gpu_block *block, uint64_t offset, void *to, uint64_t length,
                 wfs_error *error);
int wfs_gpu_set(const wfs_gpu_block *block, uint8_t value, wfs_error *error);
/* The link's speed in bytes a second: the median of several copies from pinned memory, which
 * overwrite BLOCK. Timed by the GPU; ENOTSUP where it has no clock. */
int wfs_gpu_link_speed(const wfs_gpu_block *block, double *speed, wfs_error *error);
int wfs_gpu_model(const wfs_device *device, char *name, size_t size, wfs_error *error);
