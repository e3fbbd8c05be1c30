#include "os/no_fork.h"

#include <fcntl.h>

#include "base/cleanup.h"
#include "base/fork.h"
#include "base/size.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
static int *descriptors;
static size_t count;

static void let_go_of_all(void)
{
    WFS_AUTOCLOSE int nothing = count ? open("/", O_PATH | O_CLOEXEC) : -1;
    while (count)
        dup3(nothing, descriptors[--count], O_CLOEXEC);
}

WFS_HOLD_ACROSS_FORK(&lock, let_go_of_all())

bool wfs_no_fork_add(int fd)
{
    WFS_LOCK(&lock);
    return WFS_APPEND(descriptors, count, fd);
}

static void forget(int fd)
{
    for (size_t i = 0; i < count; i++)
        if (descriptors[i] == fd)
            descriptors[i] = descriptors[--count];
    if (!count)
        free(WFS_STEAL(descriptors));
}

void wfs_no_fork_remove(int fd)
{
    WFS_LOCK(&lock);
    forget(fd);
}

void wfs_no_fork_close(int fd)
{
    WFS_LOCK(&lock);
    forget(fd);
    wfs_cleanup_close(&fd);
}
