/* Passthrough: the kernel reads and maps a backing file itself, and the daemon hears nothing of it.
 *
 * It takes libfuse 3.17, Linux 6.9 and CAP_SYS_ADMIN. Without one of them, nothing is registered.
 */
#pragma once

#include <fuse_lowlevel.h>
#include <stdatomic.h>

#include "base/text.h"

/* Zero is a mount that has not been offered passthrough. */
typedef struct wfs_passthrough {
    int channel; /* the session's descriptor, borrowed while `agreed` */
    atomic_bool agreed;
    _Atomic int refusal; /* why the kernel last refused a backing file, or 0 */
} wfs_passthrough;

/* Asks for passthrough in the reply to INIT. SOURCE is the directory of the backing files. */
void wfs_passthrough_negotiate(wfs_passthrough *passthrough, struct fuse_conn_info *connection,
                               const char *source);
/* What stands in the way, as a clause, or NULL. */
const char *wfs_passthrough_obstacle(const wfs_passthrough *passthrough);

/* The id under which the kernel now has its own reference to FD, or 0 if it refuses. */
int wfs_passthrough_register(wfs_passthrough *passthrough, int fd);
void wfs_passthrough_unregister(const wfs_passthrough *passthrough, int id);
/* Makes the reply to an open name that backing file. */
void wfs_passthrough_apply(struct fuse_file_info *file, int id);

/* Says which way reads take, and why. */
void wfs_passthrough_describe(const wfs_passthrough *passthrough, bool preload, wfs_text *out);
