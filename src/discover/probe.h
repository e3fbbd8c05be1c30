/* Looking at a directory's files without waiting for one that stalls.
 *
 * A link or a mountpoint may lead to a file system that does not answer. So if the scope has a
 * prober, each look runs as a background call, and a file whose look is overdue is pending: its
 * error is WFS_PENDING. The prober remembers that background call, so a later scan starts no second
 * one, and has its answer once there is one. Without a prober, the calling thread waits for
 * every look, and those at a remote store are made in parallel. */
#pragma once

#include "format/files/dirent.h"
#include "format/files/index.h"
#include "format/reader.h"

typedef struct wfs_probe wfs_probe;

/* For one directory, and one scan at a time. Zero is ready for use. */
struct wfs_prober {
    wfs_probe **overdue;
    size_t count;
    double patience; /* for the next background call */
};

/* Before each scan. */
void wfs_prober_begin(wfs_prober *prober);
void wfs_prober_clear(wfs_prober *prober);

/* Fills in the ENTRIES of the real path DIRECTORY, whose names are set. */
int wfs_probe_entries(const char *directory, wfs_dirent *entries, size_t count,
                      const wfs_scope *scope, wfs_error *error);

/* As much of a file as it takes to group it. */
typedef struct wfs_content_sample {
    wfs_error problem; /* its code is 0 if the file could be read, and may be WFS_PENDING */
    wfs_index index;   /* the files that it names */
    /* The rest is not for an index. */
    wfs_head head;
    const wfs_reader *reader;
    bool
        is_alone; /* it heads a distributed checkpoint, in a subdirectory that holds nothing else */
} wfs_content_sample;

/* Reads FILE, which has been looked at. LIST_MEMBERS is for a derivation. NULL when memory runs
 * out. */
wfs_probe *wfs_probe_content(const char *directory, const wfs_dirent *file, const wfs_scope *scope,
                             wfs_companion_lister *list_members);
/* Valid until the probe is released. */
const wfs_content_sample *wfs_probe_sample(const wfs_probe *probe);
void wfs_probe_unref(wfs_probe *probe);
WFS_DEFINE_AUTOPTR(wfs_probe, wfs_probe_unref)
