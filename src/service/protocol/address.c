#include "service/protocol/address.h"

#include <stdio.h>
#include <sys/stat.h>

#include "base/text.h"
#include "service/protocol/protocol.h"

static bool is_own_directory(const char *path)
{
    struct stat status;
    if (mkdir(path, 0755) == 0)
        chmod(path, 0755);
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           !(status.st_mode & 0022) && access(path, W_OK) == 0;
}

int wfs_socket_directory(const char *runtime, char path[PATH_MAX], wfs_error *error)
{
    if (runtime && runtime[0] == '/') {
        snprintf(path, PATH_MAX, "%s/weightfs", runtime);
        if (is_own_directory(path))
            return 0;
    }
    snprintf(path, PATH_MAX, "/tmp/weightfs-%u", geteuid());
    if (is_own_directory(path))
        return 0;
    return wfs_fail(error, EACCES,
                    "%s: not a directory of ours for the socket; give -o socket=PATH, or set "
                    "WEIGHTFS_SOCKET",
                    path);
}

/* A job from cron has no XDG_RUNTIME_DIR, and should still find what a login has started. */
static int default_directory(char path[PATH_MAX], wfs_error *error)
{
    char usual[32];
    snprintf(usual, sizeof(usual), "/run/user/%u", geteuid());
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    if (!runtime || !*runtime)
        runtime = geteuid() == 0 && access(usual, F_OK) < 0 ? "/run" : usual;
    return wfs_socket_directory(runtime, path, error);
}

const char *wfs_socket_setting(void)
{
    const char *given = secure_getenv("WEIGHTFS_SOCKET");
    return given && *given ? given : NULL;
}

int wfs_address_reserve(const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *name = wfs_format("%s" WFS_RESERVATION_SUFFIX, path);
    if (!name)
        return wfs_fail_memory(error);
    if (mknod(name, S_IFREG | 0600, 0) < 0 && errno != EEXIST)
        return wfs_fail(error, errno, "%s: %m", name);
    return 0;
}

bool wfs_address_is_reserved(const char *path)
{
    char name[PATH_MAX + sizeof(WFS_RESERVATION_SUFFIX)];
    snprintf(name, sizeof(name), "%s" WFS_RESERVATION_SUFFIX, path);
    return access(name, F_OK) == 0;
}

int wfs_service_address(const char *given, char path[PATH_MAX], wfs_error *error)
{
    char directory[PATH_MAX];
    given = given ? given : wfs_socket_setting();
    if (!given || !*given) {
        WFS_TRY(default_directory(directory, error));
        given = directory;
    }
    struct stat status;
    bool is_directory = stat(given, &status) == 0 && S_ISDIR(status.st_mode);
    WFS_AUTOFREE char *here = given[0] == '/' ? NULL : getcwd(NULL, 0);
    if (snprintf(path, PATH_MAX, "%s%s%s%s", here ? here : "", here ? "/" : "", given,
                 is_directory ? "/" WFS_SERVICE_SOCKET : "") >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: the socket's path is too long", given);
    return 0;
}
