/* What the kernel has looked up. A node's address is its id, and its references are the kernel's
 * lookup count, so a request reaches its node with no search and no lock.
 *
 * A file or checkpoint never changes: a new version of its source is another node. The
 * exception is a file that aligned/ leaves unchanged, which follows its source while it is open. */
#pragma once

#include "fs/tree/folder.h"

/* Seconds for which the kernel may trust what never changes. */
#define WFS_FOR_GOOD (365.0 * 24 * 3600)

typedef enum wfs_node_kind {
    WFS_NODE_ROOT,
    WFS_NODE_FOLDER,
    WFS_NODE_CHECKPOINT,
    WFS_NODE_TENSOR,
    WFS_NODE_FILE,
} wfs_node_kind;

typedef struct wfs_node {
    wfs_link link; /* the hash is of its path, and serves as st_ino */
    uint64_t parent_inode;
    wfs_node_kind kind;
    const wfs_view *view;
    wfs_folder *folder; /* itself, or the one that it lies in */
    wfs_content content;
    uint32_t source;             /* of a tensor: the one file that holds it, or WFS_ABSENT */
    _Atomic int64_t size;        /* -1 until a file has been measured */
    struct wfs_backing *backing; /* or NULL; only while the file is open */
} wfs_node;

/* A directory's names at one moment. `snapshot` and `manifest` are references; the rest is
 * borrowed.
 */
typedef struct wfs_directory {
    wfs_node *node;
    wfs_snapshot *snapshot;
    const wfs_entries *entries;
    wfs_manifest *manifest;
    size_t count;   /* of positions, some of which may hold nothing */
    double expires; /* until when the kernel may trust these names */
} wfs_directory;

int wfs_node_root(wfs_mount *mount, wfs_node **root, wfs_error *error);
wfs_node *wfs_node_ref(wfs_node *node);
void wfs_node_forget(wfs_node *node, uint64_t count);
void wfs_node_destroy(void *node, void *unused);
uint64_t wfs_node_inode(const wfs_node *parent, const char *name);
/* Measures a file first, if need be. */
int wfs_node_stat(wfs_node *node, struct stat *status, wfs_error *error);

int wfs_directory_open(wfs_directory *directory, wfs_node *node, wfs_error *error);
void wfs_directory_clear(wfs_directory *directory);
/* The position of NAME, or -ENOENT. */
ptrdiff_t wfs_directory_find(const wfs_directory *directory, const char *name);

typedef struct wfs_child {
    char name[NAME_MAX + 1];
    wfs_node_kind kind;
    bool costly; /* its attributes would take a look at the source */
    bool is_pending;
} wfs_child;

/* False if POSITION holds nothing. */
bool wfs_directory_child(const wfs_directory *directory, size_t position, wfs_child *child);
/* The child's node, with one more lookup counted. */
int wfs_directory_enter(const wfs_directory *directory, size_t position, wfs_node **node,
                        wfs_error *error);
