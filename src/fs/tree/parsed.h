/* One version of a checkpoint or file, which is parsed when it is first needed.
 *
 * Equal filesets share one of these across scans and views. So its address stands for a version,
 * and what the kernel has cached stays valid for as long as that is the same. The kernel may
 * cache a name for months after its file has gone, so it then lets go of its manifest. */
#pragma once

#include "format/parse.h"
#include "format/reader.h"
#include "fs/state.h"

typedef struct wfs_parsed {
    wfs_link link;
    wfs_mount *mount;
    wfs_fileset *fileset;
    pthread_mutex_t parsing;
    pthread_mutex_t lock; /* guards `manifest`, and is never held during I/O */
    wfs_manifest *manifest;
    _Atomic(wfs_error *) failure;
    double failed_at;
    uint64_t logged; /* a hash of the failure that an earlier one has logged */

    atomic_bool is_in_background;
    _Atomic(const wfs_reader *) reader; /* of its first file, once wfs_parsed_sniff has found one */
} wfs_parsed;

/* NULL when memory runs out. */
wfs_parsed *wfs_parsed_get(wfs_mount *mount, wfs_fileset *fileset);
wfs_parsed *wfs_parsed_ref(wfs_parsed *parsed);
void wfs_parsed_unref(wfs_parsed *parsed);
WFS_DEFINE_AUTOPTR(wfs_parsed, wfs_parsed_unref)

/* Gives a reference to the parsed checkpoint. A failure is logged once. */
int wfs_parsed_manifest(wfs_parsed *parsed, wfs_manifest **manifest, wfs_error *error);
/* The same if it has been parsed already; else NULL. */
wfs_manifest *wfs_parsed_peek(wfs_parsed *parsed);
/* Whether it failed long enough ago that a new one should try again: the cause may have passed. */
bool wfs_parsed_is_due(const wfs_parsed *parsed);

/* The reader that its first file's content calls for; NULL if none does, or it cannot be read. */
const wfs_reader *wfs_parsed_sniff(wfs_parsed *parsed);

/* Run wfs_parsed_sniff or wfs_parsed_manifest as a background call. False if that, or an earlier
 * one, is overdue. PATIENCE is then shortened, for those that follow. */
bool wfs_parsed_try_sniff(wfs_parsed *parsed, double *patience);
bool wfs_parsed_try_parse(wfs_parsed *parsed, double *patience);

/* Drops the manifests that nobody uses and whose files have changed or gone, if enough has been
 * parsed since the last time to pay for looking at all of them. */
void wfs_parsed_sweep(wfs_mount *mount);
