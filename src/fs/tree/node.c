#include "fs/tree/node.h"

#define ROOT_INODE 1

uint64_t wfs_node_inode(const wfs_node *parent, const char *name)
{
    /* 63 bits, for programs that keep it in a signed number; never 0 or the root's. */
    uint64_t inode = wfs_hash_string(parent->link.hash, name) >> 1;
    return inode > ROOT_INODE ? inode : inode + 2;
}

static bool same_node(const void *member, void *fresh)
{
    const wfs_node *a = member;
    const wfs_node *b = fresh;
    return a->kind == b->kind && a->view == b->view && a->folder == b->folder &&
           a->content.ops == b->content.ops && a->content.parsed == b->content.parsed &&
           a->content.number == b->content.number;
}

void wfs_node_destroy(void *node, void *unused)
{
    wfs_parsed_unref(((wfs_node *)node)->content.parsed);
    wfs_folder_unref(((wfs_node *)node)->folder);
    free(node);
}

int wfs_node_get(const wfs_node *wanted, const char *name, wfs_node **node, wfs_error *error)
{
    wfs_node *fresh = malloc(sizeof(*fresh) + strlen(name) + 1);
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = *wanted;
    memcpy(fresh->name, name, strlen(name) + 1);
    wfs_folder_ref(fresh->folder);
    if (fresh->content.parsed)
        wfs_parsed_ref(fresh->content.parsed);
    *node = wfs_set_intern(&fresh->folder->mount->nodes, &fresh->link, same_node);
    if (*node != fresh)
        wfs_node_destroy(fresh, NULL);
    return *node ? 0 : wfs_fail_memory(error);
}

int wfs_node_root(wfs_mount *mount, wfs_node **root, wfs_error *error)
{
    WFS_AUTOPTR(wfs_folder) top = NULL;
    WFS_TRY(wfs_folder_top(mount, &top, error));
    return wfs_node_get(&(wfs_node){{.hash = ROOT_INODE}, ROOT_INODE, WFS_NODE_ROOT, .folder = top},
                        "", root, error);
}

wfs_node *wfs_node_ref(wfs_node *node)
{
    if (node->kind != WFS_NODE_ROOT)
        wfs_set_ref(&node->folder->mount->nodes, &node->link);
    return node;
}

void wfs_node_forget(wfs_node *node, uint64_t count)
{
    if (node->kind != WFS_NODE_ROOT &&
        wfs_set_unref(&node->folder->mount->nodes, &node->link, count))
        wfs_node_destroy(node, NULL);
}
