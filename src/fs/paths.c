#include "fs/paths.h"

#include <inttypes.h>
#include <libgen.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include "base/hash.h"
#include "base/path.h"
#include "discover/hub.h"
#include "service/protocol/address.h"
#include "source/stores/remote_store.h"

bool wfs_is_descriptor_mountpoint(const char *mountpoint)
{
    const char *number = strncmp(mountpoint, "/dev/fd/", 8) == 0 ? mountpoint + 8 : "";
    return *number && strspn(number, "0123456789") == strlen(number);
}

/* A file keeps its own name even if it is a link, since shards are grouped by name. */
static int resolve_file(const char *path, char directory[PATH_MAX], char name[NAME_MAX + 1])
{
    WFS_AUTOFREE char *for_directory = strdup(path);
    WFS_AUTOFREE char *for_name = strdup(path);
    if (!for_directory || !for_name || !realpath(dirname(for_directory), directory))
        return -1;
    snprintf(name, NAME_MAX + 1, "%s", basename(for_name));
    return 0;
}

static int resolve_in_store(wfs_mount *mount, wfs_error *error)
{
    int mode = wfs_store_resolve(mount->top.store, mount->source, mount->directory, error);
    WFS_TRY(mode);
    if (S_ISDIR(mode))
        return 0;
    char *slash = strrchr(mount->directory, '/');
    if (snprintf(mount->file, sizeof(mount->file), "%s", slash + 1) > NAME_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: the file's name is too long", mount->source);
    *slash = '\0';
    return 0;
}

static int resolve_source(wfs_mount *mount, wfs_error *error)
{
    const char *given = mount->options->source;
    if (wfs_is_url(given))
        WFS_TRY(wfs_remote_store_open(given, &mount->top.store, mount->source, error));
    else if (snprintf(mount->source, sizeof(mount->source), "%s", given) >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "the path of SOURCE is too long");
    if (mount->top.store)
        return resolve_in_store(mount, error);
    const char *source = mount->source;
    struct stat status;
    if (stat(source, &status) < 0) {
        wfs_error_set(error, errno, "%s: %m; SOURCE is a directory of weights or a checkpoint file",
                      source);
        return wfs_hub_suggest(source, error);
    }
    if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
        return wfs_fail(error, EINVAL, "%s: SOURCE must be a directory or a regular file", source);
    if (S_ISDIR(status.st_mode) ? !realpath(source, mount->directory)
                                : resolve_file(source, mount->directory, mount->file) < 0)
        return wfs_fail(error, errno, "%s: %m", source);
    return 0;
}

/* A SOURCE with links in it is resolved anew at each look. Links under /proc mean something else by
 * then, and a path that passes through the mountpoint could no longer be followed. */
static int choose_top(wfs_mount *mount, wfs_error *error)
{
    mount->top.is_shared = mount->options->shared;
    if (mount->top.store) {
        memcpy(mount->top.path, mount->directory, PATH_MAX);
        return 0;
    }
    const char *source = mount->source;
    WFS_AUTOFREE char *here = source[0] == '/' ? NULL : getcwd(NULL, 0);
    WFS_AUTOFREE char *path = here ? wfs_path_join(here, source) : strdup(source);
    if (!path)
        return wfs_fail_memory(error);
    const char *given = mount->file[0] ? dirname(path) : path;
    wfs_dirent found = wfs_dirent_look("/", given, &(wfs_scope){.fence = mount->top.fence}, NULL);
    bool follows = found.is_link && !found.error && !wfs_path_within(given, "/proc") &&
                   !wfs_path_within(given, "/dev/fd");
    snprintf(mount->top.path, sizeof(mount->top.path), "%s", follows ? given : mount->directory);
    return 0;
}

/* 1 if the mount table has a line for DEVICE with TEXT in it, 0 if not, -1 if that is unknown. */
static int find_mount(dev_t device, const char *text)
{
    char marker[32];
    snprintf(marker, sizeof(marker), " %u:%u ", major(device), minor(device));
    FILE *mounts = device ? fopen("/proc/self/mountinfo", "re") : NULL;
    if (!mounts)
        return -1;
    WFS_AUTOFREE char *line = NULL;
    bool found = false;
    for (size_t size = 0; !found && getline(&line, &size, mounts) > 0;)
        found = strstr(line, marker) && strstr(line, text);
    fclose(mounts);
    return found;
}

bool wfs_mount_is_detached(void *mount)
{
    return find_mount(((wfs_mount *)mount)->device, "") == 0;
}

bool wfs_is_mounted_weightfs(dev_t device)
{
    return find_mount(device, " - fuse.weightfs ") > 0;
}

static bool has_weightfs_on(const char *path)
{
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    bool found = false;
    for (const struct mntent *entry; mounts && (entry = getmntent(mounts));)
        if (strcmp(entry->mnt_dir, path) == 0)
            found = strcmp(entry->mnt_type, "fuse.weightfs") == 0;
    if (mounts)
        endmntent(mounts);
    return found;
}

static int resolve_mountpoint(wfs_mount *mount, wfs_error *error)
{
    const char *given = mount->options->mountpoint;
    if (wfs_is_descriptor_mountpoint(given)) {
        snprintf(mount->mountpoint, sizeof(mount->mountpoint), "%s", given);
        return 0;
    }
    /* statfs always reaches the daemon, whereas stat may be answered from the kernel's cache. */
    struct statfs system;
    if (statfs(given, &system) < 0 && errno == ENOTCONN)
        return wfs_fail(error, ENOTCONN,
                        "%s: the daemon of an earlier mount has died; run `fusermount3 -uz %s`",
                        given, given);
    if (!realpath(given, mount->mountpoint) || stat(mount->mountpoint, &mount->covered) < 0)
        return wfs_fail(error, errno, "%s: %m; MOUNTPOINT is a directory, which `mkdir -p` makes",
                        given);
    if (!S_ISDIR(mount->covered.st_mode))
        return wfs_fail(error, ENOTDIR, "%s: MOUNTPOINT must be a directory", given);
    if (has_weightfs_on(mount->mountpoint))
        return wfs_fail(error, EBUSY,
                        "%s: weightfs is mounted there already; run `fusermount3 -u %s`", given,
                        given);
    if (wfs_path_within(mount->directory, mount->mountpoint))
        return wfs_fail(error, EINVAL, "%s: a mount there would hide SOURCE; choose another",
                        given);
    if (access("/dev/fuse", F_OK) < 0)
        return wfs_fail(error, ENODEV,
                        "/dev/fuse is missing; run `modprobe fuse`, or start the container with "
                        "`--device /dev/fuse` (loading and sharing work without a mount)");
    mount->top.fence = mount->mountpoint;
    return 0;
}

/* The default name depends on the mountpoint alone, so a restart gives the same one. Namespaces may
 * each have a mount at one path, though, and a descriptor says nothing of where it is mounted. */
static uint64_t socket_hash(const wfs_mount *mount)
{
    if (!mount->top.fence)
        return wfs_hash_number(wfs_hash_string(0, mount->directory), (uint64_t)getpid());
    return wfs_hash_number(wfs_hash_string(0, mount->mountpoint), mount->covered.st_ino);
}

static int resolve_socket(wfs_mount *mount, wfs_error *error)
{
    const char *given = mount->options->socket;
    char directory[PATH_MAX];
    char name[NAME_MAX + 1];
    struct stat status;
    snprintf(name, sizeof(name), "%016" PRIx64 ".sock", socket_hash(mount));
    mount->has_own_socket_name = !given || (stat(given, &status) == 0 && S_ISDIR(status.st_mode));
    /* Other users cannot enter XDG_RUNTIME_DIR. */
    const char *runtime = mount->options->shared ? NULL : getenv("XDG_RUNTIME_DIR");
    if (mount->uid == 0)
        runtime = "/run";
    if (!given)
        WFS_TRY(wfs_socket_directory(runtime, directory, error));
    else if (mount->has_own_socket_name ? !realpath(given, directory)
                                        : resolve_file(given, directory, name) < 0)
        return wfs_fail(error, errno, "socket=%s: %m; make its directory first", given);

    WFS_AUTOFREE char *path = wfs_path_join(directory, name);
    if (!path)
        return wfs_fail_memory(error);
    if (strlen(path) >= sizeof(mount->socket))
        return wfs_fail(error, ENAMETOOLONG, "socket=%s: the path is too long", path);
    if (mount->top.fence && wfs_path_within(path, mount->mountpoint))
        return wfs_fail(error, EINVAL,
                        "%s: the mount would hide the socket; choose another socket=", path);
    memcpy(mount->socket, path, strlen(path) + 1);
    return 0;
}

int wfs_mount_resolve_paths(wfs_mount *mount, wfs_error *error)
{
    WFS_TRY(resolve_source(mount, error));
    WFS_TRY(resolve_mountpoint(mount, error));
    WFS_TRY(choose_top(mount, error));
    return resolve_socket(mount, error);
}
