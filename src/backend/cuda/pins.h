/* Pins: parts of source files that are mapped, and registered so that a GPU can read them.
 *
 * Nothing here touches a mapping: that would raise SIGBUS if the file were truncated. Registered
 * pins count against host_limit=, and the least recently used give way. With `pin` they stay for
 * the next copy. Without it a thread releases them once the link has been idle for a moment. They
 * are registered in the side context, on which each has a hold. */
#pragma once

#include "backend/cuda/backend.h"

/* Why bytes are staged. */
typedef enum wfs_reason {
    WFS_NO_REASON,
    WFS_BY_OPTION,
    WFS_PIECES_SMALL,
    WFS_NOT_CACHED,
    WFS_OVER_LIMIT,
    WFS_REFUSED,
    WFS_OLD_MODULE,
    WFS_TOO_FEW_BYTES,
    WFS_NO_SIDE,
    WFS_MAPPING_SLOW,
    WFS_LINK_IDLE,
    WFS_REASON_COUNT,
} wfs_reason;

typedef struct wfs_pin {
    struct wfs_pin *next;
    wfs_stamp stamp;
    uint64_t series; /* of the transfer that it was made for */
    uint64_t start;  /* in the file; this and the length are whole pages */
    uint64_t length;
    char *bytes;
    bool is_registered;
    size_t users; /* under the GPU's pins_lock, once it is registered */
} wfs_pin;

/* Bytes of a source, for a transfer of that series. */
typedef struct wfs_pages {
    wfs_source *source;
    uint64_t series;
    uint64_t start;
    uint64_t end;
} wfs_pages;

/* Moves on to the next SIZE bytes; false at the end of the source. */
bool wfs_pages_advance(wfs_pages *pages, uint64_t size);
bool wfs_pin_holds(const wfs_pin *pin, const wfs_pages *pages);
/* A registered pin that holds them, or NULL. */
wfs_pin *wfs_pin_find(wfs_gpu *gpu, const wfs_pages *pages);
/* Maps them and fills their page tables, if they are cached. It may stall with the source, and
 * calls no CUDA. */
wfs_reason wfs_pin_map(const wfs_pages *pages, wfs_pin **pin);
/* Reads them into the page cache as far as it can, and waits for that. */
void wfs_pages_fetch(const wfs_pages *pages);
/* Counts a mapped pin against the limit, for which others may go. False if there is no room. With
 * `pin`, those of LAYOUT stay, or a checkpoint over the limit would push out its own pages. */
bool wfs_pin_reserve(wfs_gpu *gpu, const wfs_pin *pin, const wfs_layout *layout);
/* Follows a reservation. The side context is ready. */
CUresult wfs_pin_register(wfs_gpu *gpu, wfs_pin *pin);
/* Ends the use that finding or mapping began. PIN may be NULL. */
void wfs_pin_return(wfs_gpu *gpu, wfs_pin *pin);

/* GPU memory of always the same SIZE, in the side context, which is ready; or 0 if there is no
 * room. One that is returned serves the next copy, or goes with the pins. */
CUdeviceptr wfs_scratch_take(wfs_gpu *gpu, uint64_t size);
void wfs_scratch_return(wfs_gpu *gpu, CUdeviceptr scratch);

/* Sees to it that the unused pins are released, without `pin`. */
void wfs_pins_release_later(wfs_gpu *gpu);
/* Releases them now. */
void wfs_pins_drop(wfs_gpu *gpu);
/* The same, when the GPU is used no more. */
void wfs_pins_close(wfs_gpu *gpu);
