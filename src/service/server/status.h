/* The state of a service, as the struct of WFS_IOC_STATS and as JSON.
 *
 * A mount that leaves its copies to the user's service shows that service's limits and memory,
 * which it shares, but only the copies that have a name in the mount. */
#pragma once

#include "service/client/delegation.h"
#include "service/resident/resident.h"

/* Fills in STATS, which is zero but for its input. Its device is asked, if that is a GPU. */
int wfs_status_count(wfs_residents *table, const wfs_delegated_status *delegated,
                     struct wfs_ioc_stats *stats, const wfs_progress_hook *progress,
                     wfs_error *error);

/* What a status says of the service's owner. Without a mount, only the socket is set. */
typedef struct wfs_status {
    const char *socket;
    const char *source;
    const char *mountpoint;
    const char *read_path;

    const wfs_delegated_status *delegated;
} wfs_status;

/* The JSON of `weightfsctl status`. Without WITH_NAMES, it lists no copies. */
void wfs_status_write(wfs_residents *table, const wfs_status *status, bool with_names,
                      wfs_text *out);

/* These two are of the copies that have a name in VOLUME, or of all if that is 0. The second writes
 * a JSON array, with the names relative to PREFIX unless that is NULL. */
void wfs_status_look(wfs_residents *table, uint64_t volume, wfs_service_state *state);
void wfs_status_list_copies(wfs_residents *table, uint64_t volume, const char *prefix,
                            wfs_text *out);

/* A progress hook that stops once the double at DEADLINE has passed. */
int wfs_status_is_overdue(void *deadline, uint64_t done, uint64_t total);
