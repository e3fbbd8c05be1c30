#include "fs/kernel/channel.h"

#include <linux/fuse.h>

#if FUSE_VERSION < FUSE_MAKE_VERSION(3, 14)
int wfs_channel_amend(struct fuse_session *session, wfs_error *error)
{
    return 0;
}
#else
/* Of Linux 6.6; older headers lack it. */
#define OPCODE_STATX 52
#define OPCODE_NONE 0

static ssize_t receive(int fd, void *to, size_t size, void *mount)
{
    ssize_t result = read(fd, to, size);
    if (result < 0 && errno == ECONNABORTED)
        errno = ENODEV;
    struct fuse_in_header *header = to;
    if (result >= (ssize_t)sizeof(*header) && header->opcode == OPCODE_STATX)
        header->opcode = OPCODE_NONE;
    return result;
}

static ssize_t send_amended(int fd, struct iovec *parts, int count, void *context)
{
#if FUSE_VERSION < FUSE_MAKE_VERSION(3, 17)
    wfs_mount *mount = context;
    if (mount->is_greeting && atomic_exchange(&mount->is_greeting, false) && count == 2 &&
        parts[1].iov_len >= FUSE_COMPAT_22_INIT_OUT_SIZE)
        ((struct fuse_init_out *)parts[1].iov_base)->flags |= FUSE_PARALLEL_DIROPS;
#endif
    return writev(fd, parts, count);
}

int wfs_channel_amend(struct fuse_session *session, wfs_error *error)
{
    struct fuse_custom_io io = {.writev = send_amended, .read = receive};
    return fuse_session_custom_io(session, &io, fuse_session_fd(session)) < 0
               ? wfs_fail_memory(error)
               : 0;
}
#endif
