/* A file system that takes its time to say who has a lock, as NFS does. Only threads other than the
 * first are kept waiting, so that the program overtakes them. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

int fcntl64(int fd, int cmd, ...)
{
    va_list rest;
    va_start(rest, cmd);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (cmd == F_OFD_GETLK && gettid() != getpid())
        usleep(150000);
    __typeof__(fcntl64) *real = dlsym(RTLD_NEXT, "fcntl64");
    return real(fd, cmd, argument);
}
