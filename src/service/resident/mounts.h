/* The mounts that leave their copies to this service. The table's lock guards the list. */
#pragma once

#include "service/protocol/protocol.h"

typedef struct wfs_known_mount {
    struct wfs_known_mount *next;
    uint64_t volume;
    int fd; /* of the counters */
    wfs_counters *counters;
} wfs_known_mount;

/* Takes FD over, unless it fails or knows the mount already. */
int wfs_mounts_add(wfs_known_mount **mounts, uint64_t volume, int *fd, wfs_error *error);
bool wfs_mounts_have(const wfs_known_mount *mounts, uint64_t volume);
void wfs_mounts_remove_ended(wfs_known_mount **mounts);
void wfs_mounts_clear(wfs_known_mount **mounts);
