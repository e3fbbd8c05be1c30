/* Pins: parts of source files that are mapped, and registered so that a GPU can read them.
 *
 * Nothing here touches a mapping: that would raise SIGBUS if the file were truncated. Registered
 * pins count against host_limit=, and the least recently used give way. With `pin` they stay for
 * the next copy. Without it a thread releases them once the link has been idle for a moment. They
 * are registered in the side context, on which each has a hold. */
#pragma once

#include "backend/cuda/driver/device.h"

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
    WFS_SIDE_COMING,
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
    size_t users; /* under the lock of its wfs_pins, once it is registered */
} wfs_pin;

/* An engine's pins for one GPU. */
typedef struct wfs_pins {
    const wfs_gpu *gpu;
    _Atomic double sent_at; /* when an upload last gave the link something */
    atomic_size_t count;
    _Atomic CUdeviceptr spare_scratch;

    pthread_mutex_t lock; /* guards the rest, and is never held in the driver */
    pthread_cond_t changed;
    wfs_pin *first; /* the registered ones, least recently used first */
    wfs_pin **end;
    size_t dropping; /* pins that have left the list, and still count against the limit */
    bool has_releaser;
    bool is_closing;
} wfs_pins;

void wfs_pins_init(wfs_pins *pins, const wfs_gpu *gpu);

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
wfs_pin *wfs_pin_find(wfs_pins *pins, const wfs_pages *pages);
/* Maps them and fills their page tables, if they are cached. It may stall with the source, and
 * calls no CUDA. */
wfs_reason wfs_pin_map(const wfs_pages *pages, wfs_pin **pin);
/* Reads them into the page cache as far as it can, and waits for that. */
void wfs_pages_fetch(const wfs_pages *pages);
/* Counts a mapped pin against the limit, for which others may go. False if there is no room. With
 * `pin`, those of LAYOUT stay, or a checkpoint over the limit would push out its own pages. */
bool wfs_pin_reserve(wfs_pins *pins, const wfs_pin *pin, const wfs_layout *layout);
/* Follows a reservation. The side context is ready. */
CUresult wfs_pin_register(wfs_pins *pins, wfs_pin *pin);
/* Ends the use that finding or mapping began. PIN may be NULL. */
void wfs_pin_return(wfs_pins *pins, wfs_pin *pin);

/* GPU memory of always the same SIZE, in the side context, which is ready; or 0 if there is no
 * room. One that is returned serves the next copy, or goes with the pins. */
CUdeviceptr wfs_scratch_take(wfs_pins *pins, uint64_t size);
void wfs_scratch_return(wfs_pins *pins, CUdeviceptr scratch);

/* Sees to it that the unused pins are released, without `pin`. */
void wfs_pins_release_later(wfs_pins *pins);
/* Releases them now. */
void wfs_pins_drop(wfs_pins *pins);
/* The same, when the GPU is used no more. */
void wfs_pins_clear(wfs_pins *pins);
