/* The last step of the head start under --share: the service loads the models onto the GPU.
 *
 * Each load is a request that stays open on a thread of its own. The service drops a copy that
 * nobody has attached when that ends, so the end of this process is all the cleaning up there is.
 * This process makes no CUDA context. */
#pragma once

#include <pthread.h>

#include "base/error.h"

/* Start from zero, with the lock initialised. It lasts as long as the process. */
typedef struct wfs_gpu_ahead {
    pthread_mutex_t lock; /* guards what follows */
    struct wfs_ahead_load *loads;
    wfs_error obstacle; /* the first, or a code of 0 */
} wfs_gpu_ahead;

/* Starts the load of the checkpoint that FILE belongs to, unless that has been started. */
void wfs_gpu_ahead_add(wfs_gpu_ahead *self, const char *file);
/* Returns once the service has ended every request. */
void wfs_gpu_ahead_wait(wfs_gpu_ahead *self);
/* For -v. */
void wfs_gpu_ahead_report(wfs_gpu_ahead *self);
