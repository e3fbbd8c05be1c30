/* The one interface to a device's memory. A back end moves bytes and knows no format.
 *
 * Every operation is safe from several threads at once, and blocks until nothing is in flight. */
#pragma once

#include <weightfs/ioctl.h>

#include "backend/host_budget.h"
#include "layout/transfer.h"

typedef struct wfs_ioc_device wfs_device;

/* Another process's allocations, into which a transfer's targets are offsets. */
typedef struct wfs_buffers {
    const struct wfs_ioc_buffer *handles;
    size_t count;
} wfs_buffers;

typedef struct wfs_memory {
    uint64_t free; /* on the device; UINT64_MAX for the host, where only the limit counts */
    uint64_t total;
    uint64_t granule; /* a resident copy takes a multiple of this; 0 if there can be none */
} wfs_memory;

typedef struct wfs_backend wfs_backend;

struct wfs_backend {
    /* Runs TRANSFER from its `done`. BUFFERS is NULL if the targets are this process's addresses.
     * ECANCELED if the progress hook stops it; ENOTSUP if a buffer cannot be opened from here. */
    int (*copy)(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                const wfs_progress_hook *progress, wfs_error *error);
    /* Puts the layout of TRANSFER, which has no targets yet, into SIZE bytes of new memory, and
     * returns the descriptor that keeps that alive. NODE is a NUMA node for host memory, or -1. */
    int (*load)(wfs_backend *self, wfs_transfer *transfer, uint64_t size, int node,
                const wfs_progress_hook *progress, wfs_error *error);
    int (*memory)(wfs_backend *self, wfs_memory *memory, const wfs_progress_hook *progress,
                  wfs_error *error);
    /* Gives up the pinned source pages that no copy is using. */
    void (*unpin)(wfs_backend *self, const wfs_progress_hook *progress);
    void (*free)(wfs_backend *self);
};

/* Each copies SETTINGS, and borrows ACCOUNT for its life. */
wfs_backend *wfs_host_backend_new(const wfs_settings *settings, wfs_error *error);
/* Loads CUDA into this process. ENODEV without a driver, without that GPU, or in a build without
 * CUDA. */
wfs_backend *wfs_cuda_backend_new(const wfs_device *device, const wfs_settings *settings,
                                  wfs_account account, wfs_error *error);

/* Whether one that came in a request has a known type, and nothing in its reserved field. */
bool wfs_device_is_valid(const wfs_device *device);
bool wfs_device_equal(const wfs_device *a, const wfs_device *b);
/* "cpu", or the UUID as nvidia-smi writes it. */
typedef struct wfs_device_text {
    char text[48];
} wfs_device_text;
wfs_device_text wfs_device_name(const wfs_device *device);
