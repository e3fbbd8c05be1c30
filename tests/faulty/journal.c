/* For LD_PRELOAD: appends a line to the file JOURNAL for each call that decides what a power cut
 * leaves. A line is the call, the inode, the mode and one or two paths, between tabs.
 *
 * JOURNAL_FAIL=N fails the Nth call that is no write. JOURNAL_STOP=CALL stops the process at the
 * first such call. JOURNAL_NFS=1 takes O_TMPFILE and RENAME_NOREPLACE away, and JOURNAL_FAT=1
 * O_TMPFILE and links. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved */

/* False if the call is to fail. */
static bool note(const char *call, const char *path, const char *to)
{
    static atomic_long count;
    static atomic_bool has_stopped;
    const char *stop = getenv("JOURNAL_STOP");
    const char *fail = getenv("JOURNAL_FAIL");
    const char *journal = getenv("JOURNAL");
    if (stop && strcmp(stop, call) == 0 && !atomic_exchange(&has_stopped, true))
        raise(SIGSTOP);
    if (fail && strcmp(call, "write") != 0 && ++count == strtol(fail, NULL, 10)) {
        errno = EIO;
        return false;
    }
    struct stat status = {0};
    stat(path, &status);
    int fd = journal ? open(journal, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (fd >= 0) {
        dprintf(fd, "%s\t%lu\t%o\t%s\t%s\n", call, status.st_ino, status.st_mode, path, to);
        close(fd);
    }
    return true;
}

static bool note_descriptor(const char *call, int fd)
{
    char link[NAME_MAX];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return note(call, link, "");
}

int open(const char *path, int flags, ...)
{
    bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
    va_list rest;
    va_start(rest, flags);
    /* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized) */
    mode_t mode = is_unnamed || flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (is_unnamed && (getenv("JOURNAL_NFS") || getenv("JOURNAL_FAT"))) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return openat(AT_FDCWD, path, flags, mode);
}

ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset)
{
    note_descriptor("write", fd);
    return syscall(SYS_pwrite64, fd, bytes, length, offset);
}

/* Tests have no use for the wait. */
int fsync(int fd)
{
    return note_descriptor("sync", fd) ? 0 : -1;
}

int fdatasync(int fd)
{
    return fsync(fd);
}

int renameat2(int from_fd, const char *from, int to_fd, const char *to, unsigned flags)
{
    if (flags && getenv("JOURNAL_NFS")) {
        errno = EINVAL;
        return -1;
    }
    if (!note("rename", from, to))
        return -1;
    return (int)syscall(SYS_renameat2, from_fd, from, to_fd, to, flags);
}

int rename(const char *from, const char *to)
{
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int linkat(int from_fd, const char *from, int to_fd, const char *to, int flags)
{
    if (getenv("JOURNAL_FAT")) {
        errno = EPERM;
        return -1;
    }
    return note("link", from, to) ? (int)syscall(SYS_linkat, from_fd, from, to_fd, to, flags) : -1;
}

int link(const char *from, const char *to)
{
    return linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int unlink(const char *path)
{
    return note("unlink", path, "") ? unlinkat(AT_FDCWD, path, 0) : -1;
}

int mkdir(const char *path, mode_t mode)
{
    return note("mkdir", path, path) ? mkdirat(AT_FDCWD, path, mode) : -1;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
