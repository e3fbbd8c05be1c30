/* What the daemon and a GPU worker say to each other. Both are the same executable.
 *
 * The control socket carries a wfs_greeting with the host budget's descriptor, and then
 * one byte with a new connection for each job. On a connection, a job is answered by reports, as
 * a service's request is (report.h), and the final one is followed by a wfs_job_outcome. */
#pragma once

#include "backend/backend.h"
#include "backend/report.h"

#define WFS_CONTROL_FD 3

typedef struct wfs_greeting {
    wfs_device device;
    wfs_settings settings;
    uint64_t account;
} wfs_greeting;

typedef enum wfs_operation {
    WFS_OPERATION_COPY,
    WFS_OPERATION_LOAD,
    WFS_OPERATION_MEMORY,
    WFS_OPERATION_UNPIN,
} wfs_operation;

typedef struct wfs_job {
    uint64_t operation;
    uint64_t size; /* of a load */
    uint64_t done; /* this and the next: of the transfer, whose layout and targets follow */
    uint64_t target_count;
    uint64_t buffer_count;
    struct wfs_ioc_buffer buffers[WFS_COPY_MAX_BUFFERS];
} wfs_job;

/* That of a load comes with the copy's descriptor. */
typedef struct wfs_job_outcome {
    bool broken;     /* the worker's context cannot be used again */
    bool has_no_gpu; /* it could not make one */
    wfs_traffic traffic;
    wfs_memory memory;
} wfs_job_outcome;
