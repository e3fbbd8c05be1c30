#include "lib/locate/location.h"

#include <libgen.h>
#include <string.h>

#include "base/path.h"
#include "discover/grouping.h"
#include "lib/mount.h"

void wfs_location_clear(wfs_location *location)
{
    free(location->path);
    wfs_cleanup_close(&location->fd);
    wfs_fileset_unref(location->fileset);
    *location = WFS_NO_LOCATION;
}

/* Sets the location's path to where the mount says that PATH belongs. */
static int follow_location(wfs_location *location, const char *path, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = wfs_mount_open(path, error);
    WFS_TRY(fd);
    WFS_AUTO(wfs_text) target = {0};
    WFS_TRY(wfs_mount_describe(fd, path, WFS_DESCRIBE_LOCATION, 0, &target, error));
    struct stat here;
    WFS_AUTOFREE char *real = realpath(path, NULL);
    if (!real || fstat(fd, &here) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    WFS_AUTOFREE char *joined =
        wfs_path_join(S_ISDIR(here.st_mode) ? real : dirname(real), target.data);
    if (!joined)
        return wfs_fail_memory(error);

    /* From a bind-mounted subdirectory, ".." leads out of the mount. */
    struct stat there;
    if (stat(joined, &there) < 0 || there.st_dev != here.st_dev)
        return wfs_fail_unmounted(error, ENOTTY, path);
    location->path = realpath(joined, NULL);
    location->in_mount = location->path != NULL;
    return location->path ? 0 : wfs_fail(error, errno, "%s: %m", path);
}

int wfs_location_in_mount(wfs_location *location, const char *path, wfs_error *error)
{
    wfs_location_clear(location);
    int result = follow_location(location, path, error);
    /* A checkpoint that cannot be read is a directory that cannot be opened. */
    if (result == -EIO)
        location->in_mount = (location->path = realpath(path, NULL)) != NULL;
    WFS_TRY(result);
    WFS_AUTOCLOSE int fd = wfs_mount_open(location->path, error);
    WFS_TRY(fd);
    result = wfs_mount_ask(fd, path, WFS_IOC_INFO, &location->info.header, error);
    if (result == 0)
        location->fd = wfs_steal_fd(&fd);
    return result == -EINVAL ? 0 : result;
}

static int take_fileset(wfs_location *location, const wfs_catalog *catalog, ptrdiff_t index,
                        wfs_error *error)
{
    WFS_TRY((int)(index < 0 ? index : 0));
    location->fileset = wfs_fileset_ref(catalog->filesets[index]);
    location->path = wfs_path_join(location->fileset->directory, location->fileset->name);
    return location->path ? 0 : wfs_fail_memory(error);
}

static int look_at_directory(wfs_location *location, const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *real = realpath(path, NULL);
    if (!real)
        return wfs_fail(error, errno, "%s: %m", path);
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &(wfs_scope){.only_primary = true}, error));
    if (wfs_catalog_has_model(&catalog))
        return take_fileset(location, &catalog, wfs_catalog_choose(&catalog, error), error);
    location->path = WFS_STEAL(real);
    return 0;
}

/* A link keeps its own name and directory: in a Hub cache, its target has neither. A name that no
 * file has may still be that of a set of shards. */
static int look_at_file(wfs_location *location, const char *path, bool is_head, wfs_error *error)
{
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    WFS_AUTOFREE char *parent = slash ? strndup(path, (size_t)(name - path)) : strdup(".");
    WFS_AUTOFREE char *real = parent ? realpath(parent, NULL) : NULL;
    if (!real)
        return wfs_fail(error, errno, "%s: %m", path);
    struct stat status;
    wfs_scope scope = {.only = lstat(path, &status) == 0 ? name : NULL, .is_head = is_head};
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &scope, error));
    return take_fileset(location, &catalog, wfs_catalog_owner(&catalog, name, error), error);
}

int wfs_location_look_at_files(wfs_location *location, const char *path, wfs_error *error)
{
    wfs_location_clear(location);
    struct stat status;
    if (!*path)
        return wfs_fail(error, ENOENT, "the path is empty");
    if (stat(path, &status) < 0)
        return errno == ENOENT ? look_at_file(location, path, false, error)
                               : wfs_fail(error, errno, "%s: %m", path);
    if (S_ISDIR(status.st_mode))
        return look_at_directory(location, path, error);
    if (!S_ISREG(status.st_mode))
        return wfs_fail(error, EINVAL, "%s: neither a regular file nor a directory", path);
    return look_at_file(location, path, false, error);
}

int wfs_location_look_at_head(wfs_location *location, const char *path, wfs_error *error)
{
    wfs_location_clear(location);
    return look_at_file(location, path, true, error);
}

int wfs_location_look(wfs_location *location, const char *path, wfs_error *error)
{
    int result = wfs_location_in_mount(location, path, error);
    return result == -ENOTTY ? wfs_location_look_at_files(location, path, error) : result;
}

char *wfs_location_in_view(const char *real, const char *view)
{
    struct stat own;
    struct stat above;
    WFS_AUTOFREE char *top = stat(real, &own) == 0 ? strdup(real) : NULL;
    if (!top)
        return NULL;
    char *slash = top;
    while ((slash = strchr(slash + 1, '/'))) {
        *slash = '\0';
        if (stat(top, &above) == 0 && above.st_dev == own.st_dev)
            break;
        *slash = '/';
    }
    return wfs_format("%s/%s%s", top, view, slash ? strchrnul(slash + 1, '/') : "");
}

bool wfs_is_worth_entering(const wfs_catalog *catalog, const wfs_dirent *entry)
{
    return !entry->error && S_ISDIR(entry->mode) &&
           !wfs_is_hub_blobs(&catalog->listing, entry->name) && !wfs_is_hub_absences(entry->name) &&
           wfs_catalog_find(catalog, entry->name) < 0;
}
