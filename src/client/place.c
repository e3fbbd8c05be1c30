#include "client/place.h"

#include <libgen.h>
#include <string.h>

#include "client/mount.h"
#include "core/path.h"

void wfs_place_clear(wfs_place *place)
{
    free(place->path);
    wfs_cleanup_close(&place->fd);
    wfs_candidate_unref(place->candidate);
    *place = WFS_NO_PLACE;
}

/* Sets the place's path to where the mount says that PATH belongs. */
static int follow_location(wfs_place *place, const char *path, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = wfs_mount_open(path, error);
    WFS_TRY(fd);
    WFS_AUTO(wfs_text) location = {0};
    WFS_TRY(wfs_mount_describe(fd, path, WFS_DESCRIBE_LOCATION, 0, &location, error));
    struct stat here;
    WFS_AUTOFREE char *real = realpath(path, NULL);
    if (!real || fstat(fd, &here) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    WFS_AUTOFREE char *joined =
        wfs_path_join(S_ISDIR(here.st_mode) ? real : dirname(real), location.data);
    if (!joined)
        return wfs_fail_memory(error);

    /* From a bind-mounted subdirectory, ".." leads out of the mount. */
    struct stat there;
    if (stat(joined, &there) < 0 || there.st_dev != here.st_dev)
        return wfs_fail_unmounted(error, ENOTTY, path);
    place->path = realpath(joined, NULL);
    return place->path ? 0 : wfs_fail(error, errno, "%s: %m", path);
}

int wfs_place_in_mount(wfs_place *place, const char *path, wfs_error *error)
{
    wfs_place_clear(place);
    WFS_TRY(follow_location(place, path, error));
    WFS_AUTOCLOSE int fd = wfs_mount_open(place->path, error);
    WFS_TRY(fd);
    int result = wfs_mount_ask(fd, path, WFS_IOC_INFO, &place->info.header, error);
    if (result == 0)
        place->fd = wfs_steal_fd(&fd);
    return result == -EINVAL ? 0 : result;
}

static int take_candidate(wfs_place *place, const wfs_catalog *catalog, ptrdiff_t index,
                          wfs_error *error)
{
    WFS_TRY((int)(index < 0 ? index : 0));
    place->candidate = wfs_candidate_ref(catalog->candidates[index]);
    place->path = wfs_path_join(place->candidate->directory, place->candidate->name);
    return place->path ? 0 : wfs_fail_memory(error);
}

static int look_at_directory(wfs_place *place, const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *real = realpath(path, NULL);
    if (!real)
        return wfs_fail(error, errno, "%s: %m", path);
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &(wfs_scope){0}, error));
    if (catalog.count)
        return take_candidate(place, &catalog, wfs_catalog_choose(&catalog, error), error);
    place->path = WFS_STEAL(real);
    return 0;
}

/* A link keeps its own name and directory: in a Hub cache, its target has neither. A name that no
 * file has may still be that of a set of shards. */
static int look_at_file(wfs_place *place, const char *path, bool is_head, wfs_error *error)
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
    return take_candidate(place, &catalog, wfs_catalog_owner(&catalog, name, error), error);
}

int wfs_place_look_at_files(wfs_place *place, const char *path, wfs_error *error)
{
    wfs_place_clear(place);
    struct stat status;
    if (!*path)
        return wfs_fail(error, ENOENT, "the path is empty");
    if (stat(path, &status) < 0)
        return errno == ENOENT ? look_at_file(place, path, false, error)
                               : wfs_fail(error, errno, "%s: %m", path);
    if (S_ISDIR(status.st_mode))
        return look_at_directory(place, path, error);
    if (!S_ISREG(status.st_mode))
        return wfs_fail(error, EINVAL, "%s: neither a regular file nor a directory", path);
    return look_at_file(place, path, false, error);
}

int wfs_place_look_at_head(wfs_place *place, const char *path, wfs_error *error)
{
    wfs_place_clear(place);
    return look_at_file(place, path, true, error);
}

int wfs_place_look(wfs_place *place, const char *path, wfs_error *error)
{
    int result = wfs_place_in_mount(place, path, error);
    return result == -ENOTTY ? wfs_place_look_at_files(place, path, error) : result;
}

bool wfs_is_worth_entering(const wfs_listing *listing, const wfs_dirent *entry)
{
    return !entry->error && S_ISDIR(entry->mode) && !wfs_is_hub_blobs(listing, entry->name) &&
           !wfs_is_hub_absences(entry->name);
}
