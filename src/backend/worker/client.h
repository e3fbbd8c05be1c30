/* A GPU's back end, run in a process of its own so that the daemon never loads CUDA.
 *
 * Only a new process clears a sticky CUDA error, and an idle context holds hundreds of MiB of the
 * GPU. So the worker starts on demand, is replaced when it breaks, and ends when it is idle. */
#pragma once

#include <sys/types.h>

#include "backend/backend.h"

/* The worker is this executable again, with this argument; its main then calls wfs_worker_main. */
#define WFS_WORKER_ARGUMENT "--gpu-worker"
int wfs_worker_main(void);

/* Starts nothing yet. */
wfs_backend *wfs_worker_backend_new(const wfs_device *device, const wfs_settings *settings,
                                    wfs_account account, wfs_error *error);
/* Ends the process if it has been idle for keep=. */
void wfs_worker_expire(wfs_backend *backend);
/* 0 if none is running. */
pid_t wfs_worker_pid(wfs_backend *backend);
