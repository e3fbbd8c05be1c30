#include "fs/kernel/channel.h"

#include <linux/fuse.h>

#include "fs/kernel/late_interrupts.h"

#if FUSE_VERSION < FUSE_MAKE_VERSION(3, 14)
int wfs_channel_amend(struct fuse_session *session, wfs_error *error)
{
    return 0;
}
#else
/* Of Linux 6.6 and 6.9; older headers lack them. */
#define OPCODE_STATX 52
#define OPCODE_NONE 0
#define HAS_MORE_FLAGS (1u << 30)
#define MORE_FLAG_PASSTHROUGH (1u << 5)

/* The 32-bit words of INIT and of its reply. */
enum {
    GREETING_FLAGS = 3,
    OFFERED_MORE_FLAGS = 4,
    WANTED_MORE_FLAGS = 8,
    WANTED_STACK_DEPTH = 9,
};

static bool offers_passthrough(const uint32_t *words, size_t size)
{
    return size > OFFERED_MORE_FLAGS * sizeof(*words) && words[GREETING_FLAGS] & HAS_MORE_FLAGS &&
           words[OFFERED_MORE_FLAGS] & MORE_FLAG_PASSTHROUGH;
}

static ssize_t receive(int fd, void *to, size_t size, void *context)
{
    wfs_mount *mount = context;
    ssize_t result = read(fd, to, size);
    if (result < 0 && errno == ECONNABORTED)
        errno = ENODEV;
    struct fuse_in_header *header = to;
    if (result < (ssize_t)sizeof(*header))
        return result;
    wfs_excuse_if_interrupt(header);
    if (header->opcode == OPCODE_STATX)
        header->opcode = OPCODE_NONE;
    if (header->opcode == FUSE_INIT)
        mount->passthrough.agreed =
            offers_passthrough((uint32_t *)(header + 1), (size_t)result - sizeof(*header));
    return result;
}

static ssize_t send_amended(int fd, struct iovec *parts, int count, void *context)
{
    wfs_mount *mount = context;
    if (mount->is_greeting && atomic_exchange(&mount->is_greeting, false) && count == 2 &&
        parts[1].iov_len >= sizeof(struct fuse_init_out)) {
        uint32_t *words = parts[1].iov_base;
        words[GREETING_FLAGS] |= FUSE_PARALLEL_DIROPS;
        if (mount->passthrough.agreed) {
            words[GREETING_FLAGS] |= HAS_MORE_FLAGS;
            words[WANTED_MORE_FLAGS] |= MORE_FLAG_PASSTHROUGH;
            words[WANTED_STACK_DEPTH] = mount->passthrough.depth;
        }
    }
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
