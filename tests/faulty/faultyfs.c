/* faultyfs MOUNTPOINT: serves the working directory as a bad network file system would.
 *
 * It refuses O_DIRECT and shared mappings. What else a read of NAME suffers depends on which files
 * lie beside it: NAME.fail (EIO), NAME.short (a part of the bytes), NAME.slow (20 ms), NAME.stall
 * (no answer until that is removed, or the reader is signalled). While they wait, reads write "+"
 * and then "-" to that file. In NAME.log, a read leaves its handle, its offset and its length. */
#define FUSE_USE_VERSION 312

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <fuse_lowlevel.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>

#include "base/cleanup.h"
#include "fs/kernel/late_interrupts.h"

#define DELAY_US 20000

/* Opens PATH's switch for appending; -1 if it is off. */
static int open_switch(const char *path, const char *suffix)
{
    char name[PATH_MAX];
    snprintf(name, sizeof(name), ".%s.%s", path, suffix);
    return open(name, O_WRONLY | O_APPEND);
}

static bool is_on(const char *path, const char *suffix)
{
    WFS_AUTOCLOSE int fd = open_switch(path, suffix);
    return fd >= 0;
}

static void wait_if_on(const char *path, const char *suffix, bool until_off)
{
    WFS_AUTOCLOSE int fd = open_switch(path, suffix);
    if (fd < 0)
        return;
    dprintf(fd, "+");
    do
        usleep(DELAY_US);
    while (until_off && is_on(path, suffix) && !fuse_interrupted());
    dprintf(fd, "-");
}

static const char *relative(const char *path)
{
    return path[1] ? path + 1 : ".";
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file)
{
    return stat(relative(path), status) < 0 ? -errno : 0;
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    DIR *stream = opendir(relative(path));
    if (!stream)
        return -errno;
    for (const struct dirent *entry; (entry = readdir(stream));)
        fill(buffer, entry->d_name, NULL, 0, 0);
    return closedir(stream);
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    static _Atomic uint64_t handles;
    file->fh = ++handles;
    file->direct_io = 1;
    return file->flags & O_DIRECT ? -EINVAL : 0;
}

static int on_read(const char *path, char *to, size_t length, off_t offset,
                   struct fuse_file_info *file)
{
    WFS_AUTOCLOSE int log = open_switch(path, "log");
    if (log >= 0)
        dprintf(log, "%llu %lld %zu\n", (unsigned long long)file->fh, (long long)offset, length);
    wait_if_on(path, "stall", true);
    if (is_on(path, "stall"))
        return -EINTR;
    wait_if_on(path, "slow", false);
    if (is_on(path, "fail"))
        return -EIO;
    if (is_on(path, "short"))
        length -= length / 3;
    WFS_AUTOCLOSE int fd = open(relative(path), O_RDONLY);
    ssize_t got = fd < 0 ? -1 : pread(fd, to, length, offset);
    return got < 0 ? -errno : (int)got;
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    config->use_ino = 1;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)
    /* Without these, it tells the kernel to send no interrupts. */
    config->intr = 1;
    config->intr_signal = SIGUSR1;
#endif
    return NULL;
}

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 14)
static ssize_t receive(int fd, void *to, size_t size, void *context)
{
    ssize_t result = read(fd, to, size);
    if (result >= (ssize_t)sizeof(struct fuse_in_header))
        wfs_excuse_if_interrupt(to);
    return result;
}

static ssize_t send_parts(int fd, struct iovec *parts, int count, void *context)
{
    return writev(fd, parts, count);
}
#endif

int main(int argc, char **argv)
{
    static const struct fuse_operations operations = {.getattr = on_getattr,
                                                      .readdir = on_readdir,
                                                      .open = on_open,
                                                      .read = on_read,
                                                      .init = on_init};
    struct fuse_args args = FUSE_ARGS_INIT(1, argv);
    struct fuse *fuse = fuse_new(&args, &operations, sizeof(operations), NULL);
    if (argc != 2 || !fuse || fuse_mount(fuse, argv[1]) != 0)
        return 1;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 14)
    struct fuse_session *session = fuse_get_session(fuse);
    struct fuse_custom_io io = {.writev = send_parts, .read = receive};
    if (fuse_session_custom_io(session, &io, fuse_session_fd(session)) < 0)
        return 1;
#endif
    struct fuse_loop_config *loop = fuse_loop_cfg_create();
    /* More than weightfs stalls, so that this file system is never what blocks a healthy read. */
    fuse_loop_cfg_set_max_threads(loop, 1000);
    int result = fuse_loop_mt(fuse, loop);
    fuse_loop_cfg_destroy(loop);
    fuse_unmount(fuse);
    fuse_destroy(fuse);
    fuse_opt_free_args(&args);
    return result != 0;
}
