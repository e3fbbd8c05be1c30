/* Visiting every checkpoint below a directory. */
#include <string.h>

#include "base/path.h"
#include "client/locate/location.h"
#include "client/mount.h"
#include "format/discover/grouping.h"

typedef struct walk {
    wfs_visitor visit;
    void *context;
} walk;

/* The directories that lead here, by which a cycle of links is recognised. */
typedef struct trail {
    const char *directory;
    const struct trail *up;
} trail;

static void walk_path(const walk *self, const char *path, const trail *up);

static int walk_subdirectories(const walk *self, const wfs_listing *listing, const trail *up,
                               wfs_error *error)
{
    trail here = {listing->directory, up};
    for (size_t i = 0; i < listing->count; i++) {
        if (!wfs_is_worth_entering(listing, &listing->entries[i]))
            continue;
        WFS_AUTOFREE char *path = wfs_path_join(listing->directory, listing->entries[i].name);
        if (!path)
            return wfs_fail_memory(error);
        walk_path(self, path, &here);
    }
    return 0;
}

static int walk_files(const walk *self, const char *real, const trail *up, wfs_error *error)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &(wfs_scope){0}, error));
    for (size_t i = 0; i < catalog.count; i++) {
        WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
        WFS_AUTOFREE char *path = wfs_path_join(real, catalog.filesets[i]->name);
        if (!path || !(location.path = strdup(path)))
            return wfs_fail_memory(error);
        location.fileset = wfs_fileset_ref(catalog.filesets[i]);
        self->visit(self->context, path, &location, NULL);
    }
    return walk_subdirectories(self, &catalog.listing, up, error);
}

/* The top of the file system that holds the real path PATH, as a length of PATH. */
static size_t top_length(char *path, dev_t device)
{
    struct stat status;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        bool inside = stat(path, &status) == 0 && status.st_dev == device;
        *slash = '/';
        if (inside)
            return (size_t)(slash - path);
    }
    return strlen(path);
}

/* The directory under tensors/ that stands for the real path REAL, in any view of a mount. */
static char *counterpart(char *real, dev_t device)
{
    size_t top = top_length(real, device);
    return wfs_format("%.*s/tensors%s", (int)top, real,
                      real[top] ? strchrnul(real + top + 1, '/') : "");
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

static int visit_one(const walk *self, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    WFS_TRY(wfs_location_find(&location, path, error));
    self->visit(self->context, path, &location, NULL);
    return 0;
}

static int walk_directory(const walk *self, char *real, dev_t device, const trail *up,
                          wfs_error *error)
{
    bool plain = false;
    int result = is_plain_mount_directory(real, &plain, error);
    WFS_AUTOFREE char *tensors = plain ? counterpart(real, device) : NULL;
    if (result == -ENOTTY || (tensors && access(tensors, F_OK) < 0))
        return walk_files(self, real, up, error);
    WFS_TRY(result);
    if (tensors)
        WFS_TRY(is_plain_mount_directory(tensors, &plain, error));
    if (!tensors || !plain)
        return visit_one(self, real, error);
    WFS_AUTO(wfs_listing) listing = {0};
    WFS_TRY(wfs_listing_read(&listing, tensors, &(wfs_scope){0}, error));
    return walk_subdirectories(self, &listing, up, error);
}

static void walk_path(const walk *self, const char *path, const trail *up)
{
    struct stat status;
    WFS_AUTOFREE char *real = realpath(path, NULL);
    bool is_directory = real && stat(real, &status) == 0 && S_ISDIR(status.st_mode);
    for (const trail *above = up; is_directory && above; above = above->up)
        if (wfs_path_within(above->directory, real))
            return;
    wfs_error error;
    if ((is_directory ? walk_directory(self, real, status.st_dev, up, &error)
                      : visit_one(self, path, &error)) < 0)
        self->visit(self->context, path, NULL, &error);
}

void wfs_location_walk(const char *path, wfs_visitor visit, void *context)
{
    walk_path(&(walk){visit, context}, path, NULL);
}
