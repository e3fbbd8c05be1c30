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

/* Where this process sees the socket that the daemon calls NAMED. The caller frees it. */
char *wfs_mount_socket(const char *named);

#define wfs_fail_unmounted(error, code, path)                                                      \
    wfs_fail((error), (code), "%s: not inside a weightfs mount", (path))
