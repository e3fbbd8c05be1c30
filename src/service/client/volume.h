/* What tells equal paths apart, for a service that several containers share. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct wfs_volume {
    uint64_t id;  /* of the directory or file that is mounted there; never 0 */
    bool is_root; /* that is this process's root */
} wfs_volume;

/* The innermost mount on the way to the absolute PATH, which need not exist. */
wfs_volume wfs_volume_of(const char *path);
