#include "fs/tree/directory.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"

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

bool wfs_directory_find(const wfs_directory *directory, const char *name, wfs_child *child)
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
            if (strcmp(wfs_views[i]->name, name) == 0)
                position = i;
    }
    return position != WFS_ABSENT && wfs_directory_child(directory, position, child);
}

static wfs_node_kind kind_of(const wfs_entry *entry)
{
    if (entry->subdirectory)
        return WFS_NODE_FOLDER;
    return entry->content.ops ? WFS_NODE_FILE : WFS_NODE_CHECKPOINT;
}

bool wfs_directory_child(const wfs_directory *directory, size_t position, wfs_child *child)
{
    const wfs_view *view = directory->node->view;
    const char *name;
    const char *suffix = "";
    child->costly = child->is_pending = false;
    child->position = position;
    if (directory->entries) {
        const wfs_entry *entry = &directory->entries->entries[position];
        name = entry->name;
        child->kind = kind_of(entry);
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

int wfs_directory_enter(const wfs_directory *directory, const wfs_child *child, wfs_node **node,
                        wfs_error *error)
{
    const wfs_node *parent = directory->node;
    size_t position = child->position;
    wfs_node wanted = {.link.hash = wfs_node_inode(parent, child->name),
                       .parent_inode = parent->link.hash,
                       .kind = child->kind,
                       .view = parent->view ? parent->view : wfs_views[position],
                       .folder = parent->folder,
                       .size = -1};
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
    return wfs_node_get(&wanted, child->name, node, error);
}
