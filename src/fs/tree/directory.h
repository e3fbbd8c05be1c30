/* What a directory node holds: the views, a folder's entries in a view, or a checkpoint's tensors.
 */
#pragma once

#include "fs/tree/node.h"

/* A directory's names at one moment. `snapshot` and `manifest` are references; the rest is
 * borrowed. */
typedef struct wfs_directory {
    wfs_node *node;
    wfs_snapshot *snapshot;
    const wfs_entries *entries;
    wfs_manifest *manifest;
    size_t count;   /* of positions, some of which may hold nothing */
    double expires; /* until when the kernel may trust these names */
} wfs_directory;

int wfs_directory_open(wfs_directory *directory, wfs_node *node, wfs_error *error);
void wfs_directory_clear(wfs_directory *directory);

typedef struct wfs_child {
    char name[NAME_MAX + 1];
    wfs_node_kind kind;
    bool costly; /* its attributes would take a look at the source */
    bool is_pending;
    size_t position;
} wfs_child;

/* False if POSITION holds nothing. */
bool wfs_directory_child(const wfs_directory *directory, size_t position, wfs_child *child);
/* False if there is no NAME. */
bool wfs_directory_find(const wfs_directory *directory, const char *name, wfs_child *child);
/* The child's node, with one more lookup counted. */
int wfs_directory_enter(const wfs_directory *directory, const wfs_child *child, wfs_node **node,
                        wfs_error *error);
