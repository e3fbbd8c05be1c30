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

typedef struct open_reply {
    uint64_t handle;
    uint32_t flags;
    int32_t backing_id;
} open_reply;
#define OPEN_NO_FLUSH (1u << 5)
#define OPEN_PASSTHROUGH (1u << 7)

#if FUSE_VERSION < FUSE_MAKE_VERSION(3, 14)
#define NOT_AGREED "passthrough needs a weightfs built with libfuse 3.14 or later"
#else
#define NOT_AGREED "this kernel has no FUSE passthrough, which came with Linux 6.9"
#endif

/* File systems stack two deep. Unless SOURCE needs the second layer, it is left for an overlay on
 * top of the mount. */
void wfs_passthrough_prepare(wfs_passthrough *passthrough, const char *source)
{
    struct statfs system;
    passthrough->depth =
        statfs(source, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC ? 2 : 1;
}

int wfs_passthrough_reply(fuse_req_t request, const struct fuse_file_info *file, int id)
{
    open_reply reply = {file->fh, OPEN_PASSTHROUGH | OPEN_NO_FLUSH, id};
    return fuse_reply_buf(request, (const char *)&reply, sizeof(reply));
}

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
