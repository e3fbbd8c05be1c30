/* The staged path: readers fill the pinned slots of a ring, whatever tensors their spans hold.
 *
 * It takes what the mapped path has skipped, and beside that as much from the cursor as keeps the
 * link busy while a window is registered. Neighbouring slots are sent as one copy. */
#pragma once

#include "backend/cuda/upload/mapped.h"
#include "backend/cuda/upload/ring.h"

/* It is the reader's that takes its job, until `is_ready`. */
typedef struct wfs_slot {
    wfs_span span;
    atomic_bool is_ready;
} wfs_slot;

typedef struct wfs_staged {
    wfs_upload_jobs jobs;
    wfs_slot slots[WFS_MAX_SLOTS];

    /* Fixed. */
    wfs_upload_state *state;
    const wfs_mapped *mapped;
    wfs_rings *rings;

    /* The sender's. It changes the ring only while no job is out. */
    wfs_ring *ring;      /* NULL until something is staged */
    uint64_t arrived;    /* slots, which are then free again */
    bool is_alone;       /* mapping was paused when the ring was last sized */
    uint64_t small_size; /* of the ring, if it is the one for few and slow readers; else 0 */
    uint64_t bytes_for[WFS_REASON_COUNT];
} wfs_staged;

/* Deals free slots: first for what was skipped, then from the cursor. */
int wfs_staged_deal(wfs_staged *self, size_t readers, const wfs_progress_hook *progress,
                    wfs_error *error);
/* A reader's part: false if there was no job. */
bool wfs_staged_read(wfs_staged *self, wfs_reading *reading);
/* Sends a batch of slots if one is ready and due, and returns 1; else 0. */
int wfs_staged_send(wfs_staged *self, wfs_error *error);
