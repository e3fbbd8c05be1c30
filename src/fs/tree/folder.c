#include "fs/tree/folder.h"

#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "discover/grouping.h"
#include "format/files/file_name.h"

/* Seconds between scans while a name is pending, however many wait for it. */
#define RESCAN_PERIOD 0.1

void wfs_snapshot_unref(wfs_snapshot *snapshot)
{
    if (!snapshot || !wfs_refs_drop(&snapshot->refs))
        return;
    for (size_t i = 0; i < WFS_MAX_VIEWS; i++)
        wfs_entries_clear(&snapshot->views[i].entries);
    for (size_t i = 0; snapshot->parsed && i < snapshot->catalog.count; i++)
        wfs_parsed_unref(snapshot->parsed[i]);
    free(snapshot->parsed);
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
    /* A pending link may be a directory, unless it is named as a file of a checkpoint. */
    bool may_be = entry->error == WFS_PENDING && !entry->mode && !wfs_is_candidate(entry->name);
    if (!(S_ISDIR(entry->mode) || may_be) || mount->file[0] ||
        wfs_is_hub_blobs(listing, entry->name))
        return false;
    if (may_be)
        return true;
    for (const wfs_folder *above = folder; above->parent; above = above->parent)
        if (same_directory(&above->stamp, &entry->stamp))
            return false;
    return entry->stamp.device != mount->device &&
           !same_directory(folder->parent ? &folder->top_stamp : &listing->self.stamp,
                           &entry->stamp);
}

static wfs_scope scope_of(const wfs_mount *mount, const char *top_real)
{
    return (wfs_scope){.store = mount->top.store,
                       .fence = mount->top.fence,
                       .top = top_real,
                       .only = mount->file[0] ? mount->file : NULL,
                       .shared = mount->options->shared ? top_real : NULL};
}

static int fill_snapshot(wfs_snapshot *s, const wfs_folder *folder, wfs_listing *taken,
                         const wfs_scope *scope, wfs_error *error)
{
    WFS_TRY(wfs_catalog_build(&s->catalog, taken, scope, error));
    const wfs_listing *listing = &s->catalog.listing;
    s->parsed = calloc(s->catalog.count + 1, sizeof(wfs_parsed *));
    if (!s->parsed)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < s->catalog.count; i++) {
        if (!(s->parsed[i] = wfs_parsed_get(s->mount, s->catalog.filesets[i])))
            return wfs_fail_memory(error);
        s->is_unsettled |= wfs_fileset_is_pending(s->catalog.filesets[i]);
    }
    for (size_t i = 0; i < listing->count; i++) {
        if (is_subdirectory(folder, listing, &listing->entries[i]) &&
            !WFS_APPEND(s->subdirectories, s->subdirectory_count, &listing->entries[i]))
            return wfs_fail_memory(error);
        s->is_unsettled |= listing->entries[i].error == WFS_PENDING;
    }
    return 0;
}

static bool is_current(const wfs_snapshot *snapshot, const wfs_listing *listing,
                       const wfs_scope *scope)
{
    for (size_t i = 0; i < snapshot->catalog.count; i++)
        if (wfs_parsed_is_due(snapshot->parsed[i]))
            return false;
    return !snapshot->is_unsettled && wfs_catalog_is_current(&snapshot->catalog, listing, scope);
}

static int scan(wfs_folder *folder, wfs_error *error)
{
    WFS_AUTO(wfs_listing) listing = {0};
    char top[PATH_MAX];
    if (!folder->parent)
        WFS_TRY(wfs_top_resolve(&folder->mount->top, top, error));
    wfs_scope scope = scope_of(folder->mount, folder->parent ? folder->top_real : top);
    scope.prober = &folder->prober;
    scope.folder = folder->path;
    /* Only a listing brings a store up to date, and one file may be all that it lets us see. */
    if (scope.only && folder->snapshot)
        wfs_store_forget(scope.store);
    wfs_prober_begin(scope.prober);
    WFS_TRY(wfs_listing_read(&listing, folder->parent ? folder->real : top, &scope, error));
    /* Below the top, another directory in this one's place is another folder, with its own mode. */
    if (folder->parent &&
        (listing.self.is_link || !same_directory(&listing.self.stamp, &folder->stamp))) {
        folder->parent->stale = true;
        return wfs_fail(error, ESTALE, "%s: the directory was replaced", folder->real);
    }
    if (folder->snapshot && is_current(folder->snapshot, &listing, &scope))
        return 0;
    WFS_AUTOPTR(wfs_snapshot) fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = (wfs_snapshot){.refs = 1, .mount = folder->mount};
    for (size_t i = 0; i < WFS_MAX_VIEWS; i++)
        pthread_mutex_init(&fresh->views[i].lock, NULL);
    WFS_TRY(fill_snapshot(fresh, folder, &listing, &scope, error));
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
        asked - folder->scanned_at >= refresh ||
        (folder->snapshot->is_unsettled && asked - folder->finished_at >= RESCAN_PERIOD)) {
        double started = wfs_now();
        int result = scan(folder, error);
        folder->stale |= result < 0;
        WFS_TRY(result);
        folder->finished_at = wfs_now();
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
    for (size_t i = 0; i < s->subdirectory_count; i++) {
        const char *name = s->subdirectories[i]->name;
        if (view->mirrors ||
            (!wfs_is_hub_absences(name) && wfs_catalog_find(&s->catalog, name) < 0))
            WFS_TRY(wfs_entries_add_subdirectory(entries, s->subdirectories[i], error));
    }
    return view->list(&(wfs_dir_scan){s->mount, &s->catalog, s->parsed}, entries, error);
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
    if (own->has_pending)
        snapshot->is_unsettled = true;
    *entries = own;
    return result;
}

static void destroy(wfs_folder *folder)
{
    wfs_snapshot_unref(folder->snapshot);
    free(folder->path);
    free(folder->real);
    free(folder->top_real);
    wfs_prober_clear(&folder->prober);
    free(folder);
}

static bool same_folder(const void *member, void *fresh)
{
    const wfs_folder *a = member;
    const wfs_folder *b = fresh;
    return a->parent == b->parent && a->guarded == b->guarded && strcmp(a->path, b->path) == 0 &&
           strcmp(a->real, b->real) == 0 && same_directory(&a->stamp, &b->stamp) &&
           strcmp(a->top_real, b->top_real) == 0;
}

/* Takes over the strings of WANTED, any of which may be NULL for lack of memory. */
static int intern(wfs_folder wanted, wfs_folder **folder, wfs_error *error)
{
    wfs_folder *fresh = malloc(sizeof(*fresh));
    if (!fresh) {
        free(wanted.path);
        free(wanted.real);
        free(wanted.top_real);
        return wfs_fail_memory(error);
    }
    *fresh = wanted;
    pthread_mutex_init(&fresh->lock, NULL);
    fresh->link.hash = fresh->path ? wfs_hash_string(0, fresh->path) : 0;
    *folder = fresh->path && fresh->real && fresh->top_real
                  ? wfs_set_intern(&fresh->mount->folders, &fresh->link, same_folder)
                  : NULL;
    if (*folder != fresh)
        destroy(fresh);
    else if (fresh->parent)
        wfs_folder_ref(fresh->parent);
    return *folder ? 0 : wfs_fail_memory(error);
}

int wfs_folder_top(wfs_mount *mount, wfs_folder **folder, wfs_error *error)
{
    wfs_top_look(&mount->top);
    return intern(
        (wfs_folder){
            .mount = mount, .path = strdup(""), .real = strdup(""), .top_real = strdup("")},
        folder, error);
}

int wfs_folder_get(wfs_folder *parent, const wfs_snapshot *snapshot, const char *name,
                   wfs_folder **folder, wfs_error *error)
{
    const wfs_listing *listing = &snapshot->catalog.listing;
    const char *top_real = parent->parent ? parent->top_real : listing->directory;
    wfs_scope scope = scope_of(parent->mount, top_real);
    char real[PATH_MAX];
    wfs_dirent now = wfs_dirent_look(listing->directory, name, &scope, real);
    if (now.error || !S_ISDIR(now.mode))
        return wfs_fail(error, ENOENT, "%s: the directory is gone", name);
    return intern(
        (wfs_folder){.mount = parent->mount,
                     .parent = parent,
                     .path = wfs_format("%s%s/", parent->path, name),
                     .real = strdup(real),
                     .stamp = now.stamp,
                     .top_real = strdup(top_real),
                     .top_stamp = parent->parent ? parent->top_stamp : listing->self.stamp,
                     .guarded = now.guarded},
        folder, error);
}

wfs_dirent wfs_folder_look(const wfs_folder *folder)
{
    wfs_scope scope = scope_of(folder->mount, folder->top_real);
    wfs_dirent self = folder->parent ? wfs_dirent_look(folder->real, ".", &scope, NULL)
                                     : wfs_top_look(&folder->mount->top).self;
    bool replaced = folder->parent && self.stamp.inode != folder->stamp.inode;
    self.guarded |= folder->guarded || self.error || replaced;
    return self;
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
