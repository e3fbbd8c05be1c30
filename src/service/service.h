/* The service: devices, the resident copies on them, and the socket that hands those out. */
#pragma once

#include "service/server.h"

/* Zero may be cleared. */
typedef struct wfs_service {
    wfs_devices devices;
    wfs_residents table;
    wfs_server *server; /* the owner opens and closes it */
} wfs_service;

/* What the owner counts itself is left as it is in STATS. Its device is asked unless that is ANY.
 */
int wfs_service_stats(wfs_service *service, struct wfs_ioc_stats *stats,
                      const wfs_progress_hook *progress, wfs_error *error);

/* What a status says of the service's owner. */
typedef struct wfs_status {
    const char *source;
    const char *mountpoint;
    const char *socket;
    const char *read_path;
    struct wfs_ioc_stats stats;
} wfs_status;

/* The JSON of `weightfsctl status`. Without WITH_NAMES, it lists no copies. */
void wfs_service_describe(wfs_service *service, wfs_status *status, bool with_names, wfs_text *out);
