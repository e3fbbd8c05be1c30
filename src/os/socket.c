#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/cleanup.h"

typedef union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} control;

int wfs_packet_send(int socket, const void *bytes, size_t length, int fd)
{
    control extra = {.bytes = {0}};
    struct iovec rest = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
    if (fd >= 0) {
        extra.header.cmsg_len = CMSG_LEN(sizeof(fd));
        extra.header.cmsg_level = SOL_SOCKET;
        extra.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&extra.header), &fd, sizeof(fd));
        message.msg_control = &extra;
        message.msg_controllen = sizeof(extra);
    }
    while (rest.iov_len) {
        ssize_t n = TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL));
        if (n < 0)
            return -errno;
        rest = (struct iovec){(char *)rest.iov_base + n, rest.iov_len - (size_t)n};
        message.msg_control = NULL;
        message.msg_controllen = 0;
    }
    return 0;
}

int wfs_packet_receive(int socket, void *bytes, size_t length, int *fd)
{
    WFS_AUTOCLOSE int received = -1;
    struct iovec rest = {bytes, length};
    if (fd)
        *fd = -1;
    while (rest.iov_len) {
        control extra = {0};
        struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
        if (fd && received < 0) {
            message.msg_control = &extra;
            message.msg_controllen = CMSG_LEN(sizeof(int));
        }
        ssize_t n = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
        /* Said once if the peer left ours unread, even ahead of what it sent before it went. */
        if (n < 0 && errno == ECONNRESET)
            n = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT));
        if (n < 0)
            return errno == ECONNRESET ? -EPIPE : -errno;
        if (CMSG_FIRSTHDR(&message) && extra.header.cmsg_type == SCM_RIGHTS &&
            extra.header.cmsg_len >= CMSG_LEN(sizeof(int)))
            memcpy(&received, CMSG_DATA(&extra.header), sizeof(received));
        else if (fd && message.msg_flags & MSG_CTRUNC)
            return -EMFILE;
        if (n == 0 || message.msg_flags & MSG_TRUNC)
            return n ? -EPROTO : -EPIPE;
        rest = (struct iovec){(char *)rest.iov_base + n, rest.iov_len - (size_t)n};
    }
    if (fd)
        *fd = wfs_steal_fd(&received);
    return 0;
}

struct ucred wfs_socket_peer(int socket)
{
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer;
}

void wfs_socket_set_timeout(int socket, time_t seconds)
{
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
}

/* A path that is too long for sun_path is reached through a descriptor of its directory. */
static int address_socket(int socket, const char *path, bool binding)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *slash = strrchr(path, '/');
    WFS_AUTOCLOSE int directory = -1;
    int length = snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    if (length >= (int)sizeof(address.sun_path) && slash) {
        WFS_AUTOFREE char *parent = strndup(path, (size_t)(slash - path) + 1);
        directory = parent ? open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
        if (directory < 0)
            return -errno;
        length = snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d%s",
                          directory, slash);
    }
    if (length >= (int)sizeof(address.sun_path))
        return -ENAMETOOLONG;
    const struct sockaddr *generic = (const struct sockaddr *)&address;
    long result;
    if (binding)
        result = bind(socket, generic, sizeof(address));
    else
        result = TEMP_FAILURE_RETRY(connect(socket, generic, sizeof(address)));
    return result < 0 ? -errno : 0;
}

int wfs_socket_bind(int socket, const char *path)
{
    return address_socket(socket, path, true);
}

int wfs_socket_connect(int socket, const char *path)
{
    return address_socket(socket, path, false);
}
