/* A directory of SOURCE, shared by all views, and the latest scan of it.
 *
 * A folder is scanned when it is used and its scan is older than refresh=; nothing runs in the
 * background. A slow scan holds up only the requests for that folder. */
#pragma once

#include "fs/view.h"

/* Immutable but for the views' entries, which are made on first use. */
typedef struct wfs_snapshot {
    wfs_refs refs;
    wfs_mount *mount;
    wfs_catalog catalog;
    wfs_slot **slots; /* for each candidate */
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
    char *real;
    wfs_stamp stamp;
    bool guarded;
    atomic_bool stale;
    pthread_mutex_t lock; /* guards the rest */
    wfs_snapshot *snapshot;
    double scanned_at;
} wfs_folder;

/* The top folder, with PARENT and SUBDIRECTORY NULL, or one below PARENT. */
int wfs_folder_get(wfs_mount *mount, wfs_folder *parent, const wfs_dirent *subdirectory,
                   wfs_folder **folder, wfs_error *error);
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
