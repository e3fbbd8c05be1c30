/* One version of a checkpoint or file, which is parsed at most once, when it is first needed.
 *
 * Equal candidates share a slot across scans and views. So a slot's address stands for a version,
 * and what the kernel has cached stays valid for as long as the slot is the same. */
#pragma once

#include "format/candidate.h"
#include "fs/mount.h"

typedef struct wfs_slot {
    wfs_link link;
    wfs_mount *mount;
    wfs_candidate *candidate;
    pthread_mutex_t lock; /* held while parsing */
    _Atomic(wfs_model *) model;
    _Atomic(wfs_error *) failure;
    double failed_at;
    uint64_t logged; /* a hash of the failure that an earlier slot has logged */
} wfs_slot;

/* NULL when memory runs out. */
wfs_slot *wfs_slot_get(wfs_mount *mount, wfs_candidate *candidate);
wfs_slot *wfs_slot_ref(wfs_slot *slot);
void wfs_slot_unref(wfs_slot *slot);
WFS_DEFINE_AUTOPTR(wfs_slot, wfs_slot_unref)

/* Points MODEL at the parsed checkpoint, which the slot owns. A failure is logged once. */
int wfs_slot_model(wfs_slot *slot, const wfs_model **model, wfs_error *error);
/* Whether it failed long enough ago that a new slot should try again: the cause may have passed. */
bool wfs_slot_is_due(const wfs_slot *slot);
