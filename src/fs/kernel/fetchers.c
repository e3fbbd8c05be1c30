#include "fs/kernel/fetchers.h"

#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "os/threads.h"

/* Each keeps the daemon's threads busy too, and the reader needs its own. Two keep ahead of a
 * reader, and more only get in its way. */
#define PROCESSORS_EACH 4
#define MAX_HELPFUL 2
/* From this Linux on, a reader's own read-ahead makes large folios, and ours would not. */
#define LARGE_FOLIOS "7.4"

/* close_range of Linux 5.9, which older headers lack. */
#define CLOSE_RANGE 436
#define UNSHARE_FIRST 2

void wfs_fetchers_allow(wfs_fetchers *fetchers, size_t count, dev_t device, uint64_t read_ahead)
{
    struct utsname system;
    if (!count && uname(&system) == 0 && strverscmp(system.release, LARGE_FOLIOS) < 0)
        count = wfs_min(wfs_processors_find().count / PROCESSORS_EACH, MAX_HELPFUL);
    WFS_LOCK(&fetchers->lock);
    fetchers->device = device;
    fetchers->step = read_ahead;
    fetchers->most = wfs_min(count, WFS_MAX_FETCHERS);
}

/* The next one, waiting for it; or with an INODE, the next only if it is there, and of that file.
 */
static bool take(wfs_fetchers *fetchers, uint64_t inode, wfs_fetch *fetch)
{
    WFS_LOCK(&fetchers->lock);
    while (!inode && fetchers->most && fetchers->first == fetchers->end)
        pthread_cond_wait(&fetchers->added, &fetchers->lock);
    const wfs_fetch *next = &fetchers->queue[fetchers->first % WFS_MAX_FETCHES];
    if (!fetchers->most || fetchers->first == fetchers->end || (inode && next->inode != inode))
        return false;
    *fetch = *next;
    fetchers->first++;
    return true;
}

/* The file is closed as soon as there is no more of it to do, or the mount would count as busy. */
static void fetch_from_one_file(wfs_fetchers *fetchers, wfs_fetch fetch)
{
    WFS_AUTOCLOSE int fd =
        open(fetch.path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK | WFS_FETCHER_FLAG);
    struct statx status;
    bool is_ours = fd >= 0 &&
                   statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &status) == 0 &&
                   makedev(status.stx_dev_major, status.stx_dev_minor) == fetchers->device;
    do {
        for (uint64_t at = fetch.start; is_ours && at < fetch.end; at += fetchers->step)
            posix_fadvise(fd, (off_t)at, (off_t)wfs_min(fetchers->step, fetch.end - at),
                          POSIX_FADV_WILLNEED);
        free(fetch.path);
    } while (take(fetchers, fetch.inode, &fetch));
}

static void *run_fetcher(void *context)
{
    wfs_fetchers *fetchers = context;
    if (syscall(CLOSE_RANGE, STDERR_FILENO + 1, ~0u, UNSHARE_FIRST) < 0)
        fetchers->most = 0;
    for (wfs_fetch fetch; take(fetchers, 0, &fetch);)
        fetch_from_one_file(fetchers, fetch);
    return NULL;
}

void wfs_fetchers_add(wfs_fetchers *fetchers, wfs_fetch fetch)
{
    WFS_LOCK(&fetchers->lock);
    if (fetchers->end - fetchers->first == WFS_MAX_FETCHES || !(fetch.path = strdup(fetch.path)))
        return;
    fetchers->queue[fetchers->end++ % WFS_MAX_FETCHES] = fetch;
    pthread_cond_signal(&fetchers->added);
    if (fetchers->count < fetchers->most)
        fetchers->count +=
            wfs_thread_start(&fetchers->threads[fetchers->count], run_fetcher, fetchers, NULL) == 0;
}

void wfs_fetchers_clear(wfs_fetchers *fetchers)
{
    pthread_mutex_lock(&fetchers->lock);
    fetchers->most = 0;
    pthread_cond_broadcast(&fetchers->added);
    pthread_mutex_unlock(&fetchers->lock);
    while (fetchers->count)
        pthread_join(fetchers->threads[--fetchers->count], NULL);
    while (fetchers->first < fetchers->end)
        free(fetchers->queue[fetchers->first++ % WFS_MAX_FETCHES].path);
}
