/* One version of a checkpoint or file, which is parsed when it is first needed.
 *
 * Equal candidates share a slot across scans and views. So a slot's address stands for a version,
 * and what the kernel has cached stays valid for as long as the slot is the same. The kernel may
 * cache a name for months after its file has gone, so such a slot lets go of its model. */
#pragma once

#include "format/candidate.h"
#include "format/reader.h"
#include "fs/mount.h"

typedef struct wfs_slot {
    wfs_link link;
    wfs_mount *mount;
    wfs_candidate *candidate;
    pthread_mutex_t parsing;
    pthread_mutex_t lock; /* guards `model`, and is never held during I/O */
    wfs_model *model;
    _Atomic(wfs_error *) failure;
    double failed_at;
    uint64_t logged; /* a hash of the failure that an earlier slot has logged */

    atomic_bool is_on_errand;
    _Atomic(const wfs_reader *) reader; /* of its first file, once wfs_slot_sniff has found one */
} wfs_slot;

/* NULL when memory runs out. */
wfs_slot *wfs_slot_get(wfs_mount *mount, wfs_candidate *candidate);
wfs_slot *wfs_slot_ref(wfs_slot *slot);
void wfs_slot_unref(wfs_slot *slot);
WFS_DEFINE_AUTOPTR(wfs_slot, wfs_slot_unref)

/* Gives a reference to the parsed checkpoint. A failure is logged once. */
int wfs_slot_model(wfs_slot *slot, wfs_model **model, wfs_error *error);
/* The same if it has been parsed already; else NULL. */
wfs_model *wfs_slot_parsed(wfs_slot *slot);
/* Whether it failed long enough ago that a new slot should try again: the cause may have passed. */
bool wfs_slot_is_due(const wfs_slot *slot);

/* The reader that its first file's content calls for; NULL if none does, or it cannot be read. */
const wfs_reader *wfs_slot_sniff(wfs_slot *slot);

/* Run wfs_slot_sniff or wfs_slot_model as an errand. False if that, or an earlier one, is overdue.
 * PATIENCE is then shortened, for the slots that follow. */
bool wfs_slot_try_sniff(wfs_slot *slot, double *patience);
bool wfs_slot_try_parse(wfs_slot *slot, double *patience);

/* Drops the models that nobody uses and whose files have changed or gone, if enough has been parsed
 * since the last time to pay for looking at all of them. */
void wfs_slots_sweep(wfs_mount *mount);
