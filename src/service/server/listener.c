#include "service/server/listener.h"

#include <string.h>

#include <weightfs/ioctl.h>

#include "base/cleanup.h"
#include "os/socket.h"

/* Seconds. */
#define SUCCESSION_TIMEOUT 2

/* Nothing answers on the socket of a daemon that was killed. One that lives on after a lazy unmount
 * answers that it gives way. */
static bool is_abandoned(const char *path)
{
    WFS_AUTOCLOSE int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    wfs_socket_set_timeout(probe, SUCCESSION_TIMEOUT);
    int result = wfs_socket_connect(probe, path);
    struct wfs_lease_reply reply;
    return result == -ECONNREFUSED ||
           (result == 0 &&
            wfs_packet_send(probe, WFS_SUCCESSION, sizeof(WFS_SUCCESSION), -1) == 0 &&
            wfs_packet_receive(probe, &reply, sizeof(reply), NULL) == 0 &&
            reply.error == ESHUTDOWN);
}

static int bind_over_stale(int listener, const char *path)
{
    int result = wfs_socket_bind(listener, path);
    struct stat status;
    if (result != -EADDRINUSE || lstat(path, &status) < 0 || !S_ISSOCK(status.st_mode) ||
        !is_abandoned(path))
        return result;
    unlink(path);
    return wfs_socket_bind(listener, path);
}

int wfs_listener_open(wfs_listener *listener, const char *path, mode_t mode, wfs_error *error)
{
    if (!(listener->path = strdup(path)))
        return wfs_fail_memory(error);
    listener->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int result = listener->fd < 0 ? -errno : bind_over_stale(listener->fd, path);
    if (result == 0 && (lstat(path, &listener->bound) < 0 || chmod(path, mode) < 0 ||
                        listen(listener->fd, SOMAXCONN) < 0))
        result = -errno;
    if (result < 0)
        return wfs_fail(error, -result,
                        "%s: cannot listen there (%s); choose another socket=", path,
                        strerror(-result));
    return 0;
}

bool wfs_listener_is_reachable(const wfs_listener *listener)
{
    struct stat now;
    return listener->bound.st_ino && lstat(listener->path, &now) == 0 &&
           now.st_ino == listener->bound.st_ino;
}

void wfs_listener_unlink(const wfs_listener *listener)
{
    if (wfs_listener_is_reachable(listener))
        unlink(listener->path);
}

void wfs_listener_clear(wfs_listener *listener)
{
    wfs_listener_unlink(listener);
    wfs_cleanup_close(&listener->fd);
    free(listener->path);
}
