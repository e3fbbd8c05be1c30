#include "os/prefetch_mark.h"

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "base/cleanup.h"
#include "os/no_fork.h"

/* A model may have hundreds of files, and the program often just 1,024 descriptors. */
#define MAX_DESCRIPTOR 512

/* Returns a socket, which is not bound yet, or -1. */
static int prepare(int fd, struct sockaddr_un *address, socklen_t *length)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return -1;
    *address = (struct sockaddr_un){AF_UNIX};
    snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, "weightfs-prefetch/%jx/%jx",
             (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    *length =
        (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

int wfs_prefetch_mark(int fd)
{
    struct sockaddr_un address;
    socklen_t length;
    WFS_AUTOCLOSE int mark = prepare(fd, &address, &length);
    if (mark < 0 || bind(mark, (struct sockaddr *)&address, length) < 0)
        return -errno;
    if (mark > MAX_DESCRIPTOR)
        return -EMFILE;
    return wfs_no_fork_add(mark) ? wfs_steal_fd(&mark) : -ENOMEM;
}

bool wfs_has_prefetch_mark(int fd)
{
    struct sockaddr_un address;
    socklen_t length;
    WFS_AUTOCLOSE int probe = prepare(fd, &address, &length);
    return probe >= 0 && connect(probe, (struct sockaddr *)&address, length) == 0;
}
