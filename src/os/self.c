#include "os/self.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/text.h"
#include "os/daemonize.h"

static struct {
    const char *path; /* the loader's */
    int fd;
} library = {.fd = -1};

void wfs_self_hold_library(void)
{
    Dl_info info;
    if (library.fd >= 0 || !dladdr(&library, &info))
        return;
    library.path = info.dli_fname;
    library.fd = open(library.path, O_RDONLY | O_CLOEXEC);
}

static bool is_replaced(void)
{
    struct stat held;
    struct stat named;
    if (library.fd < 0 || fstat(library.fd, &held) < 0)
        return false;
    return stat(library.path, &named) < 0 || named.st_dev != held.st_dev ||
           named.st_ino != held.st_ino;
}

/* A preloaded library stands for the needed one of its name. Our own environment cannot be changed
 * while there are threads, so env(1) sets the variable. */
static int spawn_with_held_library(const char *argument, int fd, int as_fd, pid_t *pid)
{
    char self[16] = ""; /* not getpid, since /proc may be another pid namespace's */
    if (readlink("/proc/self", self, sizeof(self) - 1) < 0)
        return errno;
    const char *others = getenv("LD_PRELOAD");
    WFS_AUTOFREE char *preload =
        wfs_format("LD_PRELOAD=%s:/proc/%s/fd/%d", others ? others : "", self, library.fd);
    if (!preload)
        return ENOMEM;
    char program[32];
    snprintf(program, sizeof(program), "/proc/%s/exe", self);
    char *const arguments[] = {"env", preload, program, (char *)argument, NULL};
    return wfs_spawn("/usr/bin/env", arguments, fd, as_fd, false, pid);
}

int wfs_self_spawn(const char *argument, int fd, int as_fd, pid_t *pid)
{
    if (is_replaced())
        return spawn_with_held_library(argument, fd, as_fd, pid);
    char *const arguments[] = {"weightfs", (char *)argument, NULL};
    return wfs_spawn("/proc/self/exe", arguments, fd, as_fd, false, pid);
}
