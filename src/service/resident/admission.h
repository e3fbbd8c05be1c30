/* Whether a new resident copy fits on its device, and which idle ones give way. A pure choice. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct wfs_victim {
    struct wfs_resident *resident; /* not looked at */
    uint64_t bytes;
    double idle_since;
} wfs_victim;

/* Sorts the COUNT copies in IDLE, least recently used first, and sets CHOSEN to how many of them
 * must go for NEEDED bytes to fit. False if all of them would not be enough. */
bool wfs_admit(uint64_t needed, uint64_t headroom, wfs_victim *idle, size_t count, size_t *chosen);
