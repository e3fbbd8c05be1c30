#include "fs/tree/node.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "fs/tree/attributes.h"
#include "fs/tree/backing.h"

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

static int intern(const wfs_node *wanted, wfs_node **node, wfs_error *error)
{
    wfs_node *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = *wanted;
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
    return intern(&(wfs_node){{.hash = ROOT_INODE}, ROOT_INODE, WFS_NODE_ROOT, .folder = top}, root,
                  error);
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

static int measure(wfs_node *node, wfs_error *error)
{
    const wfs_file_ops *ops = node->content.ops;
    WFS_AUTO(wfs_layout) layout = {0};
    if (!ops->size)
        WFS_TRY(ops->build(&node->content, &layout, error));
    node->size = (int64_t)(ops->size ? ops->size(&node->content, NULL) : layout.length);
    return 0;
}

int wfs_node_stat(wfs_node *node, struct stat *status, wfs_error *error)
{
    if (node->content.ops && node->size < 0)
        WFS_TRY(measure(node, error));
    *status = wfs_attributes(node);
    wfs_backing_follow(node, status);
    return 0;
}

int wfs_directory_open(wfs_directory *directory, wfs_node *node, wfs_error *error)
{
    *directory = (wfs_directory){node, .expires = wfs_now() + WFS_FOR_GOOD};
    if (node->kind == WFS_NODE_ROOT) {
        while (wfs_views[directory->count])
            directory->count++;
    } else if (node->kind == WFS_NODE_FOLDER) {
        WFS_TRY(
            wfs_folder_snapshot(node->folder, &directory->snapshot, &directory->expires, error));
        WFS_TRY(wfs_snapshot_entries(directory->snapshot, node->view, &directory->entries, error));
        directory->count = directory->entries->count;
    } else if (node->kind == WFS_NODE_CHECKPOINT) {
        int result = wfs_parsed_manifest(node->content.parsed, &directory->manifest, error);
        if (result < 0)
            return result == -ESTALE ? result : -EIO;
        directory->count = directory->manifest->tensor_count;
    } else {
        return wfs_fail(error, ENOTDIR, "not a directory");
    }
    return 0;
}

void wfs_directory_clear(wfs_directory *directory)
{
    wfs_snapshot_unref(directory->snapshot);
    wfs_manifest_unref(directory->manifest);
    *directory = (wfs_directory){0};
}

ptrdiff_t wfs_directory_find(const wfs_directory *directory, const char *name)
{
    uint32_t position = WFS_ABSENT;
    if (directory->entries) {
        position = wfs_table_get(&directory->entries->by_name, name, strlen(name));
    } else if (directory->manifest) {
        const char *suffix = directory->node->view->suffix;
        if (wfs_has_suffix(name, suffix))
            position =
                wfs_manifest_find_file(directory->manifest, name, strlen(name) - strlen(suffix));
    } else {
        for (uint32_t i = 0; i < directory->count; i++)
            position = strcmp(wfs_views[i]->name, name) == 0 ? i : position;
    }
    wfs_child child;
    return position != WFS_ABSENT && wfs_directory_child(directory, position, &child)
               ? (ptrdiff_t)position
               : -ENOENT;
}

bool wfs_directory_child(const wfs_directory *directory, size_t position, wfs_child *child)
{
    const wfs_view *view = directory->node->view;
    const char *name;
    const char *suffix = "";
    child->costly = child->is_pending = false;
    if (directory->entries) {
        const wfs_entry *entry = &directory->entries->entries[position];
        name = entry->name;
        child->kind = entry->subdirectory  ? WFS_NODE_FOLDER
                      : entry->content.ops ? WFS_NODE_FILE
                                           : WFS_NODE_CHECKPOINT;
        child->is_pending = entry->is_pending;
        child->costly = entry->is_pending || entry->subdirectory ||
                        (entry->content.ops && !entry->content.ops->size);
    } else if (directory->manifest) {
        const wfs_manifest_tensor *stored = &directory->manifest->tensors[position];
        if (view->shows && !view->shows(stored))
            return false;
        name = stored->file;
        suffix = view->suffix;
        child->kind = WFS_NODE_TENSOR;
    } else {
        name = wfs_views[position]->name;
        child->kind = WFS_NODE_FOLDER;
    }
    snprintf(child->name, sizeof(child->name), "%s%s", name, suffix);
    return true;
}

int wfs_directory_enter(const wfs_directory *directory, size_t position, wfs_node **node,
                        wfs_error *error)
{
    const wfs_node *parent = directory->node;
    wfs_child child;
    if (!wfs_directory_child(directory, position, &child))
        return wfs_fail(error, ENOENT, "no such file");
    wfs_node wanted = {
        {.hash = wfs_node_inode(parent, child.name)},      parent->link.hash, child.kind,
        parent->view ? parent->view : wfs_views[position], parent->folder,    .size = -1};
    WFS_AUTOPTR(wfs_folder) below = NULL;
    if (directory->manifest) {
        wanted.content =
            (wfs_content){wanted.view->tensor_ops, parent->content.parsed, (uint32_t)position};
        const wfs_manifest_tensor *stored = &directory->manifest->tensors[position];
        wanted.source = wfs_is_composite(stored->decoder) || directory->manifest->is_derived
                            ? WFS_ABSENT
                            : stored->source;
        wanted.size = (int64_t)wanted.content.ops->size(&wanted.content, stored);
    } else if (directory->entries) {
        const wfs_entry *entry = &directory->entries->entries[position];
        wanted.content = entry->content;
        if (entry->subdirectory) {
            WFS_TRY(
                wfs_folder_get(parent->folder, directory->snapshot, entry->name, &below, error));
            wanted.folder = below;
        }
    }
    return intern(&wanted, node, error);
}
