/* Visiting every checkpoint below a directory. */
#include <string.h>

#include "base/path.h"
#include "discover/grouping.h"
#include "lib/locate/location.h"
#include "lib/mount.h"

/* The directories that lead here, by which a cycle of links is recognised. */
typedef struct trail {
    const char *directory;
    const struct trail *up;
} trail;

static void walk_path(const wfs_visitor *self, wfs_store *store, const char *path, const trail *up);

static int walk_subdirectories(const wfs_visitor *self, const wfs_catalog *catalog, const trail *up,
                               wfs_error *error)
{
    const wfs_listing *listing = &catalog->listing;
    trail here = {listing->directory, up};
    for (size_t i = 0; i < listing->count; i++) {
        if (!wfs_is_worth_entering(catalog, &listing->entries[i]))
            continue;
        WFS_AUTOFREE char *path = wfs_path_join(listing->directory, listing->entries[i].name);
        if (!path)
            return wfs_fail_memory(error);
        walk_path(self, listing->store, path, &here);
    }
    return 0;
}

static int walk_files(const wfs_visitor *self, wfs_store *store, const char *real, const trail *up,
                      wfs_error *error)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &(wfs_scope){.store = store}, error));
    for (size_t i = 0; i < catalog.count; i++) {
        WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
        WFS_AUTOFREE char *path = wfs_path_join(real, catalog.filesets[i]->name);
        if (!path || !(location.path = strdup(path)))
            return wfs_fail_memory(error);
        location.fileset = wfs_fileset_ref(catalog.filesets[i]);
        self->checkpoint(self->context, path, &location, NULL);
    }
    self->directory(self->context, store, real);
    return walk_subdirectories(self, &catalog, up, error);
}

/* Whether PATH is a directory of a mount, other than a checkpoint's own under tensors/. */
static int is_plain_mount_directory(const char *path, bool *plain, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = wfs_mount_open(path, error);
    WFS_TRY(fd);
    struct wfs_ioc_info info = {0};
    int result = wfs_mount_ask(fd, path, WFS_IOC_INFO, &info.header, error);
    *plain = result == -EINVAL;
    return *plain ? 0 : result;
}

static int visit_one(const wfs_visitor *self, wfs_store *store, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    WFS_TRY(wfs_location_find_in(&location, store, path, error));
    self->checkpoint(self->context, path, &location, NULL);
    return 0;
}

static int walk_directory(const wfs_visitor *self, wfs_store *store, const char *real,
                          const trail *up, wfs_error *error)
{
    bool plain = false;
    int result = store ? -ENOTTY : is_plain_mount_directory(real, &plain, error);
    WFS_AUTOFREE char *tensors = plain ? wfs_location_in_view(real, "tensors") : NULL;
    if (result == -ENOTTY || (tensors && access(tensors, F_OK) < 0))
        return walk_files(self, store, real, up, error);
    WFS_TRY(result);
    if (tensors)
        WFS_TRY(is_plain_mount_directory(tensors, &plain, error));
    if (!tensors || !plain)
        return visit_one(self, store, real, error);
    WFS_AUTO(wfs_catalog) folder = {0};
    WFS_TRY(wfs_listing_read(&folder.listing, tensors, &(wfs_scope){0}, error));
    WFS_TRY(walk_subdirectories(self, &folder, up, error));
    WFS_AUTOFREE char *mirror = wfs_location_in_view(real, "aligned");
    if (mirror)
        self->directory(self->context, NULL, mirror);
    return 0;
}

static void walk_path(const wfs_visitor *self, wfs_store *store, const char *path, const trail *up)
{
    char real[PATH_MAX];
    wfs_error error;
    int mode = wfs_store_resolve(store, path, real, &error);
    bool is_directory = mode >= 0 && S_ISDIR(mode);
    for (const trail *above = up; is_directory && above; above = above->up)
        if (wfs_path_within(above->directory, real))
            return;
    int result;
    if (is_directory)
        result = walk_directory(self, store, real, up, &error);
    else
        result = visit_one(self, store, path, &error);
    if (result == -ENOENT && !store)
        wfs_hub_suggest(path, &error);
    if (result < 0)
        self->checkpoint(self->context, path, NULL, &error);
}

void wfs_location_walk(const char *path, const wfs_visitor *visitor)
{
    WFS_AUTOPTR(wfs_store) store = NULL;
    WFS_AUTOFREE char *inside = NULL;
    wfs_error error;
    if (wfs_location_store(path, &store, &inside, &error) < 0) {
        visitor->checkpoint(visitor->context, path, NULL, &error);
        return;
    }
    WFS_AUTOFREE char *cached = store ? NULL : wfs_hub_find(path);
    walk_path(visitor, store, cached ? cached : inside, NULL);
}
