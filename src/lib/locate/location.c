#include "lib/locate/location.h"

#include <libgen.h>
#include <string.h>

#include "base/path.h"
#include "lib/mount.h"
#include "source/stores/remote_store.h"

/* What every daemon has that this library can work with. */
#define NEEDED_FEATURES (WFS_FEATURE_OMISSIONS | WFS_FEATURE_EXTENTS | WFS_FEATURE_PUBLISHING)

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
    /* A directory that is no checkpoint. */
    if (result == -EINVAL)
        return 0;
    WFS_TRY(result);
    if ((location->info.features & NEEDED_FEATURES) != NEEDED_FEATURES)
        return wfs_fail(
            error, EPROTO,
            "%s: the mount's daemon is too old for this library, which is version " WFS_VERSION
            "; upgrade the daemon, and mount again",
            path);
    location->fd = wfs_steal_fd(&fd);
    return 0;
}

/* Looks at PATH alone. If that leads into a mount, SPOT only tells of LOCATION. */
static int look(wfs_location *location, wfs_spot *spot, wfs_store *store, const char *path,
                wfs_error *error)
{
    wfs_location_clear(location);
    int result = store ? -ENOTTY : wfs_location_in_mount(location, path, error);
    if (result == -ENOTTY) {
        wfs_location_clear(location);
        return wfs_spot_look(spot, store, path, error);
    }
    wfs_spot_clear(spot);
    if (!location->in_mount)
        return result;
    spot->is_checkpoint = location->fd >= 0;
    spot->path = strdup(location->path);
    if (!spot->path)
        return wfs_fail_memory(error);
    spot->mirror = wfs_location_in_view(location->path, "aligned");
    if (!spot->mirror && result == 0)
        return wfs_fail(error, errno, "%s: %m", path);
    return result;
}

static int look_anywhere(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    return look(&location, spot, store, path, error);
}

int wfs_location_find_in(wfs_location *location, wfs_store *store, const char *path,
                         wfs_error *error)
{
    WFS_AUTO(wfs_spot) spot = {0};
    WFS_TRY(look(location, &spot, store, path, error));
    if (wfs_location_is_checkpoint(location))
        return 0;
    int result = wfs_search(&spot, store, path, look_anywhere, error);
    wfs_location_clear(location);
    if (result == 0 && spot.fileset) {
        location->path = WFS_STEAL(spot.path);
        location->fileset = WFS_STEAL(spot.fileset);
        return 0;
    }
    /* A broken checkpoint in a mount is still described under meta/. */
    if (result == -EIO && !store && spot.path) {
        wfs_error again;
        wfs_location_in_mount(location, spot.path, &again);
    }
    WFS_TRY(result);
    WFS_TRY(wfs_location_in_mount(location, spot.path, error));
    if (!wfs_location_is_checkpoint(location))
        return wfs_fail(error, ESTALE, "%s: changed while it was searched; open it again", path);
    return 0;
}

int wfs_location_store(const char *path, wfs_store **store, char **inside, wfs_error *error)
{
    *store = NULL;
    char real[PATH_MAX];
    if (wfs_is_url(path)) {
        WFS_TRY(wfs_remote_store_open(path, store, real, error));
        path = real;
    }
    *inside = strdup(path);
    return *inside ? 0 : wfs_fail_memory(error);
}

int wfs_location_find(wfs_location *location, const char *path, wfs_error *error)
{
    WFS_AUTOPTR(wfs_store) store = NULL;
    WFS_AUTOFREE char *inside = NULL;
    WFS_TRY(wfs_location_store(path, &store, &inside, error));
    int result = wfs_location_find_in(location, store, inside, error);
    WFS_AUTOFREE char *cached = result == -ENOENT && !store ? wfs_hub_find(path) : NULL;
    if (cached)
        result = wfs_location_find_in(location, NULL, cached, error);
    return result == -ENOENT ? wfs_hub_suggest(path, error) : result;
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
