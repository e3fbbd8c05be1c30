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
    char name[];                 /* in its directory */
} wfs_node;

int wfs_node_root(wfs_mount *mount, wfs_node **root, wfs_error *error);
/* The one node that is as WANTED and has NAME, with one more lookup counted. */
int wfs_node_get(const wfs_node *wanted, const char *name, wfs_node **node, wfs_error *error);
wfs_node *wfs_node_ref(wfs_node *node);
void wfs_node_forget(wfs_node *node, uint64_t count);
void wfs_node_destroy(void *node, void *unused);
uint64_t wfs_node_inode(const wfs_node *parent, const char *name);
