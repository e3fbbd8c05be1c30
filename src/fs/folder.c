#include "fs/folder.h"

#include <string.h>

#include "core/clock.h"
#include "core/size.h"

void wfs_snapshot_unref(wfs_snapshot *snapshot)
{
    if (!snapshot || !wfs_refs_drop(&snapshot->refs))
        return;
    for (size_t i = 0; i < WFS_MAX_VIEWS; i++)
        wfs_entries_clear(&snapshot->views[i].entries);
    for (size_t i = 0; snapshot->slots && i < snapshot->catalog.count; i++)
        wfs_slot_unref(snapshot->slots[i]);
    free(snapshot->slots);
    free(snapshot->subdirectories);
    wfs_catalog_clear(&snapshot->catalog);
    free(snapshot);
}

static bool same_directory(const wfs_stamp *a, const wfs_stamp *b)
{
    return a->device == b->device && a->inode == b->inode;
}

static bool is_subdirectory(const wfs_folder *folder, const wfs_listing *listing,
                            const wfs_dirent *entry)
{
    const wfs_mount *mount = folder->mount;
    if (!S_ISDIR(entry->mode) || mount->scope.only || entry->stamp.device == mount->device ||
        wfs_is_hub_blobs(listing, entry->name))
        return false;
    for (const wfs_folder *above = folder; above; above = above->parent)
        if (same_directory(&above->stamp, &entry->stamp))
            return false;
    return true;
}

static int fill_snapshot(wfs_snapshot *s, const wfs_folder *folder, wfs_listing *taken,
                         wfs_error *error)
{
    WFS_TRY(wfs_catalog_build(&s->catalog, taken, &s->mount->scope, error));
    const wfs_listing *listing = &s->catalog.listing;
    s->slots = calloc(s->catalog.count + 1, sizeof(wfs_slot *));
    if (!s->slots)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < s->catalog.count; i++)
        if (!(s->slots[i] = wfs_slot_get(s->mount, s->catalog.candidates[i])))
            return wfs_fail_memory(error);
    for (size_t i = 0; i < listing->count; i++)
        if (is_subdirectory(folder, listing, &listing->entries[i]) &&
            !WFS_APPEND(s->subdirectories, s->subdirectory_count, &listing->entries[i]))
            return wfs_fail_memory(error);
    return 0;
}

static bool is_current(const wfs_snapshot *snapshot, const wfs_listing *listing)
{
    for (size_t i = 0; i < snapshot->catalog.count; i++)
        if (wfs_slot_is_due(snapshot->slots[i]))
            return false;
    return wfs_catalog_is_current(&snapshot->catalog, listing, &snapshot->mount->scope);
}

static int scan(wfs_folder *folder, wfs_error *error)
{
    WFS_AUTO(wfs_listing) listing = {0};
    WFS_TRY(wfs_listing_read(&listing, folder->real, &folder->mount->scope, error));
    /* Below the top, another directory in this one's place is another folder, with its own mode. */
    if (folder->parent &&
        (listing.self.is_link || !same_directory(&listing.self.stamp, &folder->stamp))) {
        folder->parent->stale = true;
        return wfs_fail(error, ESTALE, "%s: the directory was replaced", folder->real);
    }
    if (folder->snapshot && is_current(folder->snapshot, &listing))
        return 0;
    WFS_AUTOPTR(wfs_snapshot) fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = (wfs_snapshot){.refs = 1, .mount = folder->mount};
    for (size_t i = 0; i < WFS_MAX_VIEWS; i++)
        pthread_mutex_init(&fresh->views[i].lock, NULL);
    WFS_TRY(fill_snapshot(fresh, folder, &listing, error));
    wfs_snapshot_unref(folder->snapshot);
    folder->snapshot = WFS_STEAL(fresh);
    return 0;
}

int wfs_folder_snapshot(wfs_folder *folder, wfs_snapshot **snapshot, double *expires,
                        wfs_error *error)
{
    double asked = wfs_now();
    double refresh = folder->mount->options->refresh;
    WFS_LOCK(&folder->lock);
    if (atomic_exchange(&folder->stale, false) || !folder->snapshot ||
        asked - folder->scanned_at >= refresh) {
        double started = wfs_now();
        int result = scan(folder, error);
        folder->stale |= result < 0;
        WFS_TRY(result);
        /* A directory that takes long to scan is given as long again to be used. */
        folder->scanned_at = wfs_now() - started > refresh / 2 && refresh > 0 ? wfs_now() : started;
    }
    wfs_refs_take(&folder->snapshot->refs);
    *snapshot = folder->snapshot;
    if (expires)
        *expires = folder->scanned_at + refresh;
    return 0;
}

static int list_view(const wfs_snapshot *s, const wfs_view *view, wfs_entries *entries,
                     wfs_error *error)
{
    for (size_t i = 0; i < s->subdirectory_count; i++)
        if (view->mirrors || !wfs_is_hub_absences(s->subdirectories[i]->name))
            WFS_TRY(wfs_entries_add_subdirectory(entries, s->subdirectories[i], error));
    return view->list(&(wfs_shelf){s->mount, &s->catalog, s->slots}, entries, error);
}

int wfs_snapshot_entries(wfs_snapshot *snapshot, const wfs_view *view, const wfs_entries **entries,
                         wfs_error *error)
{
    size_t index = 0;
    while (wfs_views[index] != view)
        index++;
    WFS_LOCK(&snapshot->views[index].lock);
    wfs_entries *own = &snapshot->views[index].entries;
    int result = snapshot->views[index].listed ? 0 : list_view(snapshot, view, own, error);
    snapshot->views[index].listed = result == 0;
    if (result < 0)
        wfs_entries_clear(own);
    *entries = own;
    return result;
}

static void destroy(wfs_folder *folder)
{
    wfs_snapshot_unref(folder->snapshot);
    free(folder->path);
    free(folder->real);
    free(folder);
}

static bool same_folder(const void *member, void *fresh)
{
    const wfs_folder *a = member;
    const wfs_folder *b = fresh;
    return a->parent == b->parent && a->guarded == b->guarded && strcmp(a->path, b->path) == 0 &&
           strcmp(a->real, b->real) == 0 && same_directory(&a->stamp, &b->stamp);
}

int wfs_folder_get(wfs_mount *mount, wfs_folder *parent, const wfs_dirent *subdirectory,
                   wfs_folder **folder, wfs_error *error)
{
    char real[PATH_MAX];
    wfs_dirent now = wfs_dirent_look(parent ? parent->real : mount->directory,
                                     parent ? subdirectory->name : ".", &mount->scope, real);
    if (now.error || !S_ISDIR(now.mode))
        return wfs_fail(error, ENOENT, "%s: the directory is gone",
                        parent ? subdirectory->name : mount->directory);
    wfs_folder *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = (wfs_folder){.mount = mount,
                          .parent = parent,
                          .path = parent ? wfs_format("%s%s/", parent->path, now.name) : strdup(""),
                          .real = strdup(real),
                          .stamp = now.stamp,
                          .guarded = now.guarded,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
    fresh->link.hash = fresh->path ? wfs_hash_string(0, fresh->path) : 0;
    *folder = fresh->path && fresh->real
                  ? wfs_set_intern(&mount->folders, &fresh->link, same_folder)
                  : NULL;
    if (*folder != fresh)
        destroy(fresh);
    else if (parent)
        wfs_folder_ref(parent);
    return *folder ? 0 : wfs_fail_memory(error);
}

wfs_folder *wfs_folder_ref(wfs_folder *folder)
{
    wfs_set_ref(&folder->mount->folders, &folder->link);
    return folder;
}

void wfs_folder_unref(wfs_folder *folder)
{
    while (folder && wfs_set_unref(&folder->mount->folders, &folder->link, 1)) {
        wfs_folder *parent = folder->parent;
        destroy(folder);
        folder = parent;
    }
}
