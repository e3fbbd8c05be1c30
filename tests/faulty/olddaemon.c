/* Preloaded into a client, makes every mount answer as a daemon from before the feature bits. */
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <weightfs/ioctl.h>

int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    int result = (int)syscall(SYS_ioctl, fd, request, argument);
    if (result >= 0 && request == WFS_IOC_INFO)
        ((struct wfs_ioc_info *)argument)->features = 0;
    return result;
}
