/* The devices of a service or an engine: the host, and each GPU that has been asked for. */
#pragma once

#include "backend/backend.h"

typedef struct wfs_known_gpu {
    wfs_device device;
    wfs_backend *backend;
    /* From then on it never changes, and may be read without the lock. Until then the UUID may be
     * no GPU's, and the place can go to another once nobody is asking. */
    atomic_bool has_answered;
    size_t askers;
} wfs_known_gpu;

/* wfs_cuda_backend_new or wfs_worker_backend_new. */
typedef wfs_backend *(*wfs_gpu_opener)(const wfs_device *device, const wfs_settings *settings,
                                       wfs_account account, wfs_error *error);

/* Zero may be cleared. */
typedef struct wfs_devices {
    wfs_settings settings;
    wfs_host_budget *host_budget;
    int host_budget_fd;
    wfs_gpu_opener open_gpu;
    wfs_backend *host;
    pthread_mutex_t adding;
    wfs_known_gpu gpus[WFS_MAX_GPUS];
    atomic_size_t gpu_count;

} wfs_devices;

int wfs_devices_open(wfs_devices *devices, const wfs_settings *settings, wfs_gpu_opener open_gpu,
                     wfs_error *error);
void wfs_devices_clear(wfs_devices *devices);
/* Points BACKEND at that of DEVICE, which DEVICES owns. ENODEV if there is no such GPU. */
int wfs_devices_get(wfs_devices *devices, const wfs_device *device,
                    const wfs_progress_hook *progress, wfs_backend **backend, wfs_error *error);
/* These two are for devices with workers. Ends those that have been idle for keep=. */
void wfs_devices_expire(wfs_devices *devices);
/* Kills every worker, and waits for nothing. */
void wfs_devices_kill(wfs_devices *devices);
