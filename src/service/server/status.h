/* The state of a service, as the struct of WFS_IOC_STATS and as JSON. */
#pragma once

#include "service/resident/resident.h"

/* Adds to what the owner has counted in STATS. Its device is asked, if that is a GPU. */
int wfs_status_count(wfs_residents *table, struct wfs_ioc_stats *stats,
                     const wfs_progress_hook *progress, wfs_error *error);

/* What a status says of the service's owner. Without a mount, only the socket is set. */
typedef struct wfs_status {
    const char *socket;
    const char *source;
    const char *mountpoint;
    const char *read_path;
    struct wfs_ioc_stats stats;
} wfs_status;

/* The JSON of `weightfsctl status`. Without WITH_NAMES, it lists no copies. */
void wfs_status_write(wfs_residents *table, const wfs_status *status, bool with_names,
                      wfs_text *out);
