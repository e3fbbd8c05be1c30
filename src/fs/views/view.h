/* The views at the top of a mount. A view says what a directory holds, and builds layouts. */
#pragma once

#include "discover/catalog.h"
#include "fs/tree/parsed.h"

typedef struct wfs_file_ops wfs_file_ops;

/* What a file is made from. It is the same for as long as these three are. */
typedef struct wfs_content {
    const wfs_file_ops *ops;
    wfs_parsed *parsed;
    uint32_t number; /* a tensor's index, or whatever the ops likes */
} wfs_content;

struct wfs_file_ops {
    int (*build)(const wfs_content *content, wfs_layout *layout, wfs_error *error);
    /* The size, if that takes no reading. If this is NULL, listing the directory leaves the file
     * alone, and looking it up builds it once to measure it. STORED is NULL but for a tensor. */
    uint64_t (*size)(const wfs_content *content, const wfs_manifest_tensor *stored);
};

/* A name in a directory: a subdirectory of SOURCE (no `parsed`), a checkpoint's directory of
 * tensors (no ops), or a file. */
typedef struct wfs_entry {
    const char *name;
    const wfs_dirent *subdirectory;
    wfs_content content;
    bool
        is_pending; /* what it is, and whether it exists, depends on a file that has not answered */
} wfs_entry;

/* One view's entries in one directory. It owns the names, and a reference to each `parsed`. */
typedef struct wfs_entries {
    wfs_entry *entries;
    size_t count;
    bool has_pending;
    wfs_table by_name;
    wfs_pool pool;
} wfs_entries;

/* One scan of a directory of SOURCE, as a view sees it. */
typedef struct wfs_dir_scan {
    wfs_mount *mount;
    const wfs_catalog *catalog;
    wfs_parsed *const *parsed; /* for each of the catalog's filesets */
} wfs_dir_scan;

typedef struct wfs_view {
    const char *name;
    /* Adds all but the subdirectories, which are there already. */
    int (*list)(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error);
    /* It shows SOURCE's own files, so also the directories that can hold no checkpoint. */
    bool mirrors;

    /* For a view that lists checkpoints as directories: a tensor's file is its name and SUFFIX. */
    const wfs_file_ops *tensor_ops; /* has a `size` */
    const char *suffix;
    bool (*shows)(const wfs_manifest_tensor *stored); /* NULL for every tensor */
} wfs_view;

#define WFS_MAX_VIEWS 8

/* Ends with NULL. */
extern const wfs_view *const wfs_views[];
extern const wfs_view wfs_tensors_view;
extern const wfs_view wfs_npy_view;
extern const wfs_view wfs_aligned_view;
extern const wfs_view wfs_meta_view;

/* Adds STEM followed by SUFFIX, with ~HASH between them if that name is taken or too long: add real
 * names before made-up ones. Takes a reference to CONTENT's `parsed`. */
int wfs_entries_add(wfs_entries *entries, const char *stem, const char *suffix, wfs_content content,
                    wfs_error *error);
/* Makes the entries from number FIRST on pending. */
void wfs_entries_defer(wfs_entries *entries, size_t first);
int wfs_entries_add_subdirectory(wfs_entries *entries, const wfs_dirent *subdirectory,
                                 wfs_error *error);
void wfs_entries_clear(wfs_entries *entries);

/* A `list` that gives each checkpoint a directory. */
int wfs_list_checkpoints(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error);

/* The JSON under meta/. */
void wfs_parsed_describe(wfs_parsed *parsed, wfs_text *out);
