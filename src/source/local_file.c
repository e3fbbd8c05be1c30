#include "source/local_file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/size.h"
#include "os/mapping.h"

#define NOT_TRIED (-2)

/* Pages looked at to judge a range. The cache holds long runs, and a wrong guess costs only time.
 */
#define CACHE_SAMPLES 3

/* Seconds. The kernel sets the ctime before it changes a name or the count of links. */
#define SETTLING 0.01

/* What else moves a file's ctime than a write, as hashes. */
typedef struct metadata {
    uint64_t attributes;
    uint64_t name; /* 0 if it was not looked at */
} metadata;

struct wfs_local_file {
    wfs_stamp stamp;
    _Atomic uint64_t changed; /* the latest ctime at which the file was still this version */
    pthread_mutex_t lock;     /* guards every change of that, and of what follows */
    bool was_opened;
    _Atomic(wfs_watch *) watch;
    metadata metadata; /* as of `changed` */
    int fd;
    atomic_int direct_fd;
    _Atomic(char *) probe; /* a mapping for mincore, never touched */
    const char *name;      /* it follows the path */
    char path[];
};

wfs_local_file *wfs_local_file_new(const char *path, const char *name, const wfs_stamp *stamp)
{
    wfs_local_file *file = malloc(sizeof(*file) + strlen(path) + 1 + strlen(name) + 1);
    if (!file)
        return NULL;
    *file = (wfs_local_file){
        .stamp = *stamp, .changed = stamp->changed, .fd = -1, .direct_fd = NOT_TRIED};
    pthread_mutex_init(&file->lock, NULL);
    char *rest = mempcpy(file->path, path, strlen(path) + 1);
    file->name = memcpy(rest, name, strlen(name) + 1);
    return file;
}

/* Whether STATUS is of this version in all but its ctime. */
static bool may_be_this_version(const wfs_local_file *file, const struct stat *status)
{
    wfs_stamp stamp = wfs_stamp_of(status);
    stamp.changed = file->stamp.changed;
    return wfs_stamp_equal(&stamp, &file->stamp);
}

static bool is_as_last_seen(const wfs_local_file *file, const struct stat *status)
{
    return may_be_this_version(file, status) && wfs_stamp_of(status).changed == file->changed;
}

/* FD is the file's, or -1. */
static metadata metadata_of(const struct stat *status, int fd)
{
    uint64_t attributes[] = {status->st_mode, status->st_uid, status->st_gid, status->st_nlink};
    char link[32];
    char name[PATH_MAX];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    ssize_t length = fd < 0 ? -1 : readlink(link, name, sizeof(name));
    return (metadata){wfs_hash(0, attributes, sizeof(attributes)),
                      length < 0 ? 0 : wfs_hash(0, name, (size_t)length)};
}

/* Takes the file's present ctime as this version's, if something else than a write has moved it.
 * FD is the file's, or -1 to look at the path. The caller has the lock. */
static bool accept_ctime(wfs_local_file *file, int fd)
{
    struct stat status;
    int result = fd < 0 ? stat(file->path, &status) : fstat(fd, &status);
    if (result < 0 || !may_be_this_version(file, &status))
        return false;
    if (is_as_last_seen(file, &status))
        return true;
    metadata now = metadata_of(&status, fd);
    if (!now.name)
        now.name = file->metadata.name;
    bool is_explained = memcmp(&now, &file->metadata, sizeof(now)) != 0;
    wfs_writes writes = wfs_watch_writes(file->watch);
    if (writes == WFS_WRITES_SEEN || (writes == WFS_WRITES_UNKNOWN && !is_explained))
        return false;
    file->metadata = now;
    file->changed = wfs_stamp_of(&status).changed;
    return true;
}

/* STATUS is of FD, or with -1 of the path. The caller has the lock. */
static bool is_this_version(wfs_local_file *file, int fd, const struct stat *status)
{
    if (is_as_last_seen(file, status))
        return true;
    if (!file->was_opened || !may_be_this_version(file, status))
        return false;
    if (accept_ctime(file, fd))
        return true;
    wfs_sleep(SETTLING);
    return accept_ctime(file, fd);
}

/* The same, for a caller that has not the lock, and seldom needs it. */
static bool is_still_this_version(wfs_local_file *file, int fd, const struct stat *status)
{
    if (is_as_last_seen(file, status))
        return true;
    if (!may_be_this_version(file, status))
        return false;
    WFS_LOCK(&file->lock);
    return is_this_version(file, fd, status);
}

/* The watch begins before the look, so that no write falls between them. */
static void open_first(wfs_local_file *file, int fd)
{
    struct stat status;
    wfs_watch *watch = wfs_watch_begin(fd);
    bool has_status = fstat(fd, &status) == 0;
    if (has_status && !file->changed)
        file->changed = wfs_stamp_of(&status).changed;
    if (!has_status || !is_as_last_seen(file, &status)) {
        wfs_watch_unref(watch);
        return;
    }
    file->watch = watch;
    file->metadata = metadata_of(&status, fd);
    file->was_opened = true;
}

wfs_local_file *wfs_local_file_adopt(const char *path, const wfs_stamp *stamp, int fd)
{
    wfs_local_file *file = wfs_local_file_new(path, path, stamp);
    if (!file) {
        close(fd);
        return NULL;
    }
    file->fd = fd;
    open_first(file, fd);
    return file;
}

static int fail_replaced(const wfs_local_file *file, wfs_error *error)
{
    return wfs_fail(error, ESTALE, "%s: changed or removed since it was listed; open it again",
                    file->name);
}

int wfs_local_file_open(wfs_local_file *file, wfs_error *error)
{
    WFS_LOCK(&file->lock);
    /* O_NONBLOCK, in case a FIFO has taken the file's place. */
    WFS_AUTOCLOSE int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    struct stat status;
    if (fd < 0 && errno == ENOENT)
        return fail_replaced(file, error);
    if (fd < 0 || fstat(fd, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", file->name);
    if (!file->was_opened && may_be_this_version(file, &status))
        open_first(file, fd);
    if (!is_this_version(file, fd, &status))
        return fail_replaced(file, error);
    file->fd = wfs_steal_fd(&fd);
    return 0;
}

void wfs_local_file_close(wfs_local_file *file)
{
    if (file->probe && file->probe != MAP_FAILED)
        munmap(file->probe, file->stamp.size);
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    if (file->fd >= 0)
        close(file->fd);
    file->probe = NULL;
    file->direct_fd = NOT_TRIED;
    file->fd = -1;
}

void wfs_local_file_free(wfs_local_file *file)
{
    if (!file)
        return;
    wfs_local_file_close(file);
    wfs_watch_unref(file->watch);
    pthread_mutex_destroy(&file->lock);
    free(file);
}

int wfs_local_file_descriptor(const wfs_local_file *file)
{
    return file->fd;
}

wfs_watch *wfs_local_file_watch(wfs_local_file *file)
{
    return file->watch;
}

int wfs_local_file_check_path(wfs_local_file *file, wfs_error *error)
{
    struct stat status;
    if (stat(file->path, &status) < 0 || !is_still_this_version(file, -1, &status))
        return fail_replaced(file, error);
    return 0;
}

int wfs_local_file_verify(wfs_local_file *file, wfs_error *error)
{
    struct stat status;
    if (fstat(file->fd, &status) < 0)
        return wfs_fail(error, EIO, "%s: %m", file->name);
    if (!is_still_this_version(file, file->fd, &status))
        return wfs_fail(error, EIO, "%s: changed while it was being read", file->name);
    return 0;
}

int wfs_local_file_present_stamp(wfs_local_file *file, wfs_stamp *stamp, wfs_error *error)
{
    WFS_TRY(wfs_local_file_verify(file, error));
    *stamp = file->stamp;
    stamp->changed = file->changed;
    return 0;
}

static int fail_read(wfs_local_file *file, uint64_t offset, ssize_t result, wfs_error *error)
{
    if (result < 0)
        return wfs_fail(error, errno == EFAULT ? EFAULT : EIO, "%s: cannot read at byte %ju: %m",
                        file->name, (uintmax_t)offset);
    WFS_TRY(wfs_local_file_verify(file, error));
    return wfs_fail(error, EIO, "%s: truncated: there is nothing to read at byte %ju", file->name,
                    (uintmax_t)offset);
}

int wfs_local_file_read(wfs_local_file *file, uint64_t offset, struct iovec *vectors, size_t count,
                        wfs_error *error)
{
    for (size_t got = 0;;) {
        for (; count && got >= vectors->iov_len; vectors++, count--)
            got -= vectors->iov_len;
        if (!count)
            return wfs_local_file_verify(file, error);
        vectors->iov_base = (char *)vectors->iov_base + got;
        vectors->iov_len -= got;
        ssize_t n = TEMP_FAILURE_RETRY(
            preadv(file->fd, vectors, (int)wfs_min(count, IOV_MAX), (off_t)offset));
        if (n <= 0)
            return fail_read(file, offset, n, error);
        got = (size_t)n;
        offset += got;
    }
}

static int direct_descriptor(wfs_local_file *file)
{
    if (file->direct_fd != NOT_TRIED)
        return file->direct_fd;
    WFS_LOCK(&file->lock);
    if (file->direct_fd == NOT_TRIED) {
        /* Through the descriptor, since the path may name another file by now. */
        char path[32];
        snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
        file->direct_fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    }
    return file->direct_fd;
}

int wfs_local_file_read_direct(wfs_local_file *file, uint64_t offset, void *to, size_t length,
                               wfs_error *error)
{
    int fd = direct_descriptor(file);
    size_t room = wfs_round_up(length, WFS_DIRECT_ALIGNMENT);
    for (size_t got = 0; got < length;) {
        if (fd < 0 || got % WFS_DIRECT_ALIGNMENT)
            return -ENOTSUP;
        ssize_t n =
            TEMP_FAILURE_RETRY(pread(fd, (char *)to + got, room - got, (off_t)(offset + got)));
        if (n < 0 && errno == EINVAL)
            return -ENOTSUP;
        if (n <= 0)
            return fail_read(file, offset + got, n, error);
        got += (size_t)n;
    }
    return wfs_local_file_verify(file, error);
}

static char *probe_mapping(wfs_local_file *file)
{
    if (file->probe)
        return file->probe;
    WFS_LOCK(&file->lock);
    if (!file->probe)
        file->probe = mmap(NULL, file->stamp.size, PROT_READ, MAP_SHARED, file->fd, 0);
    return file->probe;
}

/* mincore rather than cachestat, which sees nothing through overlayfs. To a user who may not write
 * the file, mincore says that everything is cached. */
bool wfs_local_file_is_cached(wfs_local_file *file, uint64_t offset, uint64_t length)
{
    char *probe = probe_mapping(file);
    if (probe == MAP_FAILED)
        return true;
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (uint64_t i = 0; i < CACHE_SAMPLES; i++) {
        uint64_t at = offset + length / CACHE_SAMPLES * i + length / CACHE_SAMPLES / 2;
        unsigned char state;
        if (mincore(probe + at / page * page, 1, &state) == 0 && !(state & 1))
            return false;
    }
    return true;
}

bool wfs_local_file_is_surely_cached(wfs_local_file *file)
{
    return wfs_is_cache_visible(file->fd, file->stamp.size) &&
           wfs_local_file_is_cached(file, 0, file->stamp.size);
}
