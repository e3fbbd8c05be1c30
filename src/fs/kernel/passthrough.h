/* Passthrough: the kernel reads and maps a backing file itself, and the daemon hears nothing of it.
 *
 * It takes libfuse 3.14, Linux 6.9 and CAP_SYS_ADMIN. Without one of them, nothing is registered.
 */
#pragma once

#include <fuse_lowlevel.h>
#include <stdatomic.h>

#include "base/text.h"

/* Zero is a mount that has not been offered passthrough. */
typedef struct wfs_passthrough {
    int channel;    /* the session's descriptor, borrowed while `agreed` */
    uint32_t depth; /* of the file systems that are stacked on a backing file, ours included */
    atomic_bool agreed;
    _Atomic int refusal; /* why the kernel last refused a backing file, or 0 */
} wfs_passthrough;

/* Before mounting, since it looks at SOURCE, the directory of the backing files, which may stall.
 */
void wfs_passthrough_prepare(wfs_passthrough *passthrough, const char *source);
/* What stands in the way, as a clause, or NULL. */
const char *wfs_passthrough_obstacle(const wfs_passthrough *passthrough);

/* The id under which the kernel now has its own reference to FD, or 0 if it refuses. */
int wfs_passthrough_register(wfs_passthrough *passthrough, int fd);
void wfs_passthrough_unregister(const wfs_passthrough *passthrough, int id);
/* Like fuse_reply_open, for a file that the kernel is to read from that backing file. */
int wfs_passthrough_reply(fuse_req_t request, const struct fuse_file_info *file, int id);

/* Says which way reads take, and why. */
void wfs_passthrough_describe(const wfs_passthrough *passthrough, bool preload, wfs_text *out);
