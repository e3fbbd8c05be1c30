#include "fs/kernel/passthrough.h"

#include <errno.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>

/* The kernel's requests, which older headers lack. libfuse's wrappers will not do: they need a
 * request that is still unanswered, and print each failure instead of returning its cause. */
typedef struct backing_map {
    int32_t fd;
    uint32_t flags;
    uint64_t padding;
} backing_map;
#define BACKING_OPEN _IOW(229, 1, backing_map)
#define BACKING_CLOSE _IOW(229, 2, uint32_t)

#ifdef FUSE_CAP_PASSTHROUGH

#define NOT_AGREED "this kernel has no FUSE passthrough, which came with Linux 6.9"

void wfs_passthrough_negotiate(wfs_passthrough *passthrough, struct fuse_conn_info *connection,
                               const char *source)
{
    /* File systems stack two deep. Unless SOURCE needs the second layer, it is left for an overlay
     * on top of the mount. */
    struct statfs system;
    if (statfs(source, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC)
        connection->max_backing_stack_depth = FUSE_BACKING_STACKED_OVER;
    connection->want |= connection->capable & FUSE_CAP_PASSTHROUGH;
    passthrough->agreed = connection->want & FUSE_CAP_PASSTHROUGH;
}

void wfs_passthrough_apply(struct fuse_file_info *file, int id)
{
    file->backing_id = id;
    file->keep_cache = 0;
}

#else

#define NOT_AGREED "passthrough needs a weightfs built with libfuse 3.17 or later"

void wfs_passthrough_negotiate(wfs_passthrough *passthrough, struct fuse_conn_info *connection,
                               const char *source)
{
    /* This libfuse cannot ask. */
}

void wfs_passthrough_apply(struct fuse_file_info *file, int id)
{
    /* Never reached, since nothing is registered. */
}

#endif

const char *wfs_passthrough_obstacle(const wfs_passthrough *passthrough)
{
    if (!passthrough->agreed)
        return NOT_AGREED;
    /* The kernel looks at our rights before it looks at the descriptor. */
    if (ioctl(passthrough->channel, BACKING_OPEN, &(backing_map){.fd = -1}) < 0 && errno == EPERM)
        return "passthrough needs CAP_SYS_ADMIN";
    return NULL;
}

int wfs_passthrough_register(wfs_passthrough *passthrough, int fd)
{
    int id = ioctl(passthrough->channel, BACKING_OPEN, &(backing_map){.fd = fd});
    if (id < 0)
        passthrough->refusal = errno;
    return id < 0 ? 0 : id;
}

void wfs_passthrough_unregister(const wfs_passthrough *passthrough, int id)
{
    if (passthrough->agreed)
        ioctl(passthrough->channel, BACKING_CLOSE, &id);
}

void wfs_passthrough_describe(const wfs_passthrough *passthrough, bool preload, wfs_text *out)
{
    const char *obstacle = wfs_passthrough_obstacle(passthrough);
    if (obstacle) {
        wfs_text_printf(out, "through the daemon: %s%s", obstacle,
                        preload ? ", so preload has no effect" : "");
        return;
    }
    wfs_text_printf(out, "passthrough for the files that aligned/ leaves unchanged%s",
                    preload ? " and for tensors, as far as host_limit= lets them be preloaded; the "
                              "rest through the daemon"
                            : "; the rest through the daemon, since -o preload is not given");
    int refusal = passthrough->refusal;
    if (refusal)
        wfs_text_printf(out, "; the kernel has refused passthrough for some files: %s",
                        refusal == ELOOP ? "their file system is stacked too deep"
                                         : strerror(refusal));
}
