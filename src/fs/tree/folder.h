/* A directory of SOURCE, shared by all views, and the latest scan of it.
 *
 * A folder is scanned when it is used and its scan is older than refresh=; nothing runs in the
 * background. A scan does not wait for a file that stalls: that file is pending in the snapshot,
 * and only those who want it wait, by asking for newer snapshots until it has answered. */
#pragma once

#include "discover/probe.h"
#include "fs/views/view.h"

/* Immutable but for the views' entries, which are made on first use. */
typedef struct wfs_snapshot {
    wfs_refs refs;
    wfs_mount *mount;
    wfs_catalog catalog;
    atomic_bool is_unsettled; /* some name in it is pending */
    wfs_parsed **parsed;      /* for each fileset */
    const wfs_dirent **subdirectories;
    size_t subdirectory_count;
    struct {
        pthread_mutex_t lock;
        bool listed;
        wfs_entries entries;
    } views[WFS_MAX_VIEWS];
} wfs_snapshot;

typedef struct wfs_folder {
    wfs_link link;
    wfs_mount *mount;
    struct wfs_folder *parent;
    char *path; /* below SOURCE, with a slash after each name; "" at the top */
    /* This and the next four are not for the top folder, which moves with SOURCE's links. */
    char *real;
    wfs_stamp stamp;
    char *top_real; /* SOURCE as it was when this folder was found */
    wfs_stamp top_stamp;
    bool guarded;
    atomic_bool stale;
    pthread_mutex_t lock; /* guards the rest */
    wfs_snapshot *snapshot;
    double scanned_at;
    double finished_at;
    wfs_prober prober;
} wfs_folder;

int wfs_folder_top(wfs_mount *mount, wfs_folder **folder, wfs_error *error);
/* The subdirectory NAME in a SNAPSHOT of PARENT. */
int wfs_folder_get(wfs_folder *parent, const wfs_snapshot *snapshot, const char *name,
                   wfs_folder **folder, wfs_error *error);
/* The directory itself, as it is now. */
wfs_dirent wfs_folder_look(const wfs_folder *folder);
wfs_folder *wfs_folder_ref(wfs_folder *folder);
void wfs_folder_unref(wfs_folder *folder);
WFS_DEFINE_AUTOPTR(wfs_folder, wfs_folder_unref)

/* A reference to a recent scan, and in EXPIRES, unless NULL, the time until which it counts. */
int wfs_folder_snapshot(wfs_folder *folder, wfs_snapshot **snapshot, double *expires,
                        wfs_error *error);
void wfs_snapshot_unref(wfs_snapshot *snapshot);
WFS_DEFINE_AUTOPTR(wfs_snapshot, wfs_snapshot_unref)

/* Points ENTRIES at what VIEW shows, which the snapshot owns. */
int wfs_snapshot_entries(wfs_snapshot *snapshot, const wfs_view *view, const wfs_entries **entries,
                         wfs_error *error);
