#include "lib/mount.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/path.h"
#include "service/protocol/address.h"

/* What another FUSE file system answers to a request that it does not know. */
static bool means_unknown(int code)
{
    return code == ENOTTY || code == ENOSYS || code == EINVAL || code == ENOTSUP;
}

int wfs_mount_try(int fd, const char *path, unsigned long request, struct wfs_ioc_header *header,
                  wfs_error *error)
{
    header->message[0] = '\0';
    if (ioctl(fd, request, header) >= 0)
        return 0;
    header->message[sizeof(header->message) - 1] = '\0';
    if (header->message[0])
        return wfs_fail(error, errno, "%s", header->message);
    if (means_unknown(errno))
        return wfs_fail_unmounted(error, ENOTTY, path);
    if (errno == ENOTCONN || errno == ECONNABORTED)
        return wfs_fail(error, errno, "%s: the mount's daemon has ended", path);
    return wfs_fail(error, errno, "%s: %m", path);
}

int wfs_mount_ask(int fd, const char *path, unsigned long request, struct wfs_ioc_header *header,
                  wfs_error *error)
{
    int result;
    do
        result = wfs_mount_try(fd, path, request, header, error);
    while (result == -EINTR);
    return result;
}

int wfs_mount_describe(int fd, const char *path, uint32_t subject, uint64_t version, wfs_text *out,
                       wfs_error *error)
{
    for (uint64_t offset = 0;;) {
        struct wfs_ioc_describe page = {
            .header.version = version, .subject = subject, .offset = offset};
        WFS_TRY(wfs_mount_ask(fd, path, WFS_IOC_DESCRIBE, &page.header, error));
        if (page.length > sizeof(page.data) || (!page.length && offset < page.total))
            return wfs_fail(error, EPROTO, "%s: the mount's answer is damaged", path);
        wfs_text_add(out, page.data, page.length);
        offset += page.length;
        if (!wfs_text_extend(out, 0))
            return wfs_fail_memory(error);
        if (offset >= page.total)
            return 0;
    }
}

static int fail_open(const char *path, wfs_error *error)
{
    int code = errno;
    char cause[WFS_MESSAGE_SIZE] = "";
    if (code == EIO && getxattr(path, "user.weightfs.error", cause, sizeof(cause) - 1) > 0)
        return wfs_fail(error, EIO, "%s", cause);
    errno = code;
    return wfs_fail(error, code, "%s: %m", path);
}

int wfs_mount_open(const char *path, wfs_error *error)
{
    struct statfs system;
    if (TEMP_FAILURE_RETRY(statfs(path, &system)) < 0 || system.f_type != WFS_FUSE_MAGIC)
        return wfs_fail_unmounted(error, ENOTTY, path);
    int fd = (int)TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
    return fd < 0 ? fail_open(path, error) : fd;
}

int wfs_mount_reach(const char *named, wfs_socket_attempt *attempt, void *context, wfs_error *error)
{
    const char *given = wfs_socket_setting();
    if (!given)
        return attempt(named, context, error);
    struct stat status;
    bool is_directory = stat(given, &status) == 0 && S_ISDIR(status.st_mode);
    WFS_AUTOFREE char *path =
        is_directory ? wfs_path_join(given, wfs_path_name(named)) : strdup(given);
    if (!path)
        return wfs_fail_memory(error);
    int result = attempt(path, context, error);
    if (result == 0 || strcmp(path, named) == 0)
        return result;
    wfs_error second;
    int again = attempt(named, context, &second);
    if (again == -ENOENT)
        return result;
    return again < 0 ? wfs_fail_with(error, &second) : 0;
}
