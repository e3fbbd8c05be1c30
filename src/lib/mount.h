/* Talking to a mount: its ioctls, with their messages turned into errors. */
#pragma once

#include <weightfs/ioctl.h>

#include "base/error.h"
#include "base/text.h"

/* Of statfs. In <linux/magic.h> only from 5.17 on. */
#define WFS_FUSE_MAGIC 0x65735546

/* Sends the struct that starts with HEADER, once. PATH is for the message. ENOTTY means that FD
 * belongs to another file system. */
int wfs_mount_try(int fd, const char *path, unsigned long request, struct wfs_ioc_header *header,
                  wfs_error *error);
/* The same, sent again for as long as signals interrupt it. */
int wfs_mount_ask(int fd, const char *path, unsigned long request, struct wfs_ioc_header *header,
                  wfs_error *error);
/* Appends a whole document of WFS_IOC_DESCRIBE to OUT, whose data is then never NULL. */
int wfs_mount_describe(int fd, const char *path, uint32_t subject, uint64_t version, wfs_text *out,
                       wfs_error *error);

/* Opens a file or directory of a FUSE file system, and returns its descriptor. ENOTTY if PATH lies
 * on any other, or does not exist. */
int wfs_mount_open(const char *path, wfs_error *error);

/* Gives 0 if the socket at PATH is the daemon's, and ENOENT if there is none. */
typedef int wfs_socket_attempt(const char *path, void *context, wfs_error *error);
/* Makes the ATTEMPT where WEIGHTFS_SOCKET would have the socket that the daemon calls NAMED. That
 * may be meant for the user's service, so if it fails, the name itself is tried. */
int wfs_mount_reach(const char *named, wfs_socket_attempt *attempt, void *context,
                    wfs_error *error);

#define wfs_fail_unreachable(error, code, named)                                                   \
    wfs_fail((error), (code),                                                                      \
             "%s: cannot reach the daemon's socket: %s; in a container, bind its directory and "   \
             "name that in WEIGHTFS_SOCKET",                                                       \
             (named), strerror(code))

#define wfs_fail_unmounted(error, code, path)                                                      \
    wfs_fail((error), (code), "%s: not inside a weightfs mount", (path))
