/* For LD_PRELOAD: makes every unmount end as one does that overtakes a request on its way to the
 * daemon, with ECONNABORTED from /dev/fuse instead of ENODEV, and says so. */
#undef _FORTIFY_SOURCE /* it would define read as well */
#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved */
ssize_t read(int fd, void *to, size_t size)
{
    static const char notice[] = "abortread: now\n";
    ssize_t result = readv(fd, &(struct iovec){to, size}, 1);
    if (result < 0 && errno == ENODEV && write(STDERR_FILENO, notice, sizeof(notice) - 1) > 0)
        errno = ECONNABORTED;
    return result;
}
