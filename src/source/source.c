#include "source/source.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/size.h"
#include "decode/cache.h"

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

struct wfs_source {
    wfs_refs refs;
    wfs_stamp stamp;
    _Atomic uint64_t changed; /* the latest ctime at which the file was still this version */
    pthread_mutex_t lock;     /* guards every change of that, and of what follows */
    bool was_opened;
    _Atomic(wfs_watch *) watch;
    metadata metadata; /* as of `changed` */
    atomic_size_t holds;
    int fd;
    atomic_int direct_fd;
    _Atomic(char *) probe; /* a mapping for mincore, never touched */
    char path[];
};

wfs_stamp wfs_stamp_of(const struct stat *status)
{
    return (wfs_stamp){status->st_dev,
                       status->st_ino,
                       (uint64_t)status->st_size,
                       status->st_mtim.tv_sec,
                       status->st_mtim.tv_nsec,
                       (uint64_t)status->st_ctim.tv_sec * 1000000000 +
                           (uint64_t)status->st_ctim.tv_nsec};
}

bool wfs_stamp_equal(const wfs_stamp *a, const wfs_stamp *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

wfs_source *wfs_source_new(const char *path, const wfs_stamp *stamp)
{
    wfs_source *source = malloc(sizeof(*source) + strlen(path) + 1);
    if (!source)
        return NULL;
    *source = (wfs_source){
        .refs = 1, .stamp = *stamp, .changed = stamp->changed, .fd = -1, .direct_fd = NOT_TRIED};
    pthread_mutex_init(&source->lock, NULL);
    memcpy(source->path, path, strlen(path) + 1);
    return source;
}

/* Whether STATUS is of this version in all but its ctime. */
static bool may_be_this_version(const wfs_source *source, const struct stat *status)
{
    wfs_stamp stamp = wfs_stamp_of(status);
    stamp.changed = source->stamp.changed;
    return wfs_stamp_equal(&stamp, &source->stamp);
}

static bool is_as_last_seen(const wfs_source *source, const struct stat *status)
{
    return may_be_this_version(source, status) && wfs_stamp_of(status).changed == source->changed;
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
static bool accept_ctime(wfs_source *source, int fd)
{
    struct stat status;
    int result = fd < 0 ? stat(source->path, &status) : fstat(fd, &status);
    if (result < 0 || !may_be_this_version(source, &status))
        return false;
    if (is_as_last_seen(source, &status))
        return true;
    metadata now = metadata_of(&status, fd);
    if (!now.name)
        now.name = source->metadata.name;
    bool is_explained = memcmp(&now, &source->metadata, sizeof(now)) != 0;
    wfs_writes writes = wfs_watch_writes(source->watch);
    if (writes == WFS_WRITES_SEEN || (writes == WFS_WRITES_UNKNOWN && !is_explained))
        return false;
    source->metadata = now;
    source->changed = wfs_stamp_of(&status).changed;
    return true;
}

/* STATUS is of FD, or with -1 of the path. The caller has the lock. */
static bool is_this_version(wfs_source *source, int fd, const struct stat *status)
{
    if (is_as_last_seen(source, status))
        return true;
    if (!source->was_opened || !may_be_this_version(source, status))
        return false;
    if (accept_ctime(source, fd))
        return true;
    wfs_sleep(SETTLING);
    return accept_ctime(source, fd);
}

/* The same, for a caller that has not the lock, and seldom needs it. */
static bool is_still_this_version(wfs_source *source, int fd, const struct stat *status)
{
    if (is_as_last_seen(source, status))
        return true;
    if (!may_be_this_version(source, status))
        return false;
    WFS_LOCK(&source->lock);
    return is_this_version(source, fd, status);
}

/* The watch begins before the look, so that no write falls between them. */
static void open_first(wfs_source *source, int fd)
{
    struct stat status;
    wfs_watch *watch = wfs_watch_begin(fd);
    bool has_status = fstat(fd, &status) == 0;
    if (has_status && !source->changed)
        source->changed = wfs_stamp_of(&status).changed;
    if (!has_status || !is_as_last_seen(source, &status)) {
        wfs_watch_unref(watch);
        return;
    }
    source->watch = watch;
    source->metadata = metadata_of(&status, fd);
    source->was_opened = true;
}

wfs_source *wfs_source_adopt(const char *path, const wfs_stamp *stamp, int fd)
{
    wfs_source *source = wfs_source_new(path, stamp);
    if (!source) {
        close(fd);
        return NULL;
    }
    source->fd = fd;
    source->holds = 1;
    open_first(source, fd);
    return source;
}

wfs_source *wfs_source_find(const char *path, wfs_error *error)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return wfs_fail_null(error, errno, "%s: %m", path);
    if (!S_ISREG(status.st_mode))
        return wfs_fail_null(error, EINVAL, "%s: not a regular file", path);
    wfs_stamp stamp = wfs_stamp_of(&status);
    wfs_source *source = wfs_source_new(path, &stamp);
    return source ? source : wfs_fail_memory_null(error);
}

wfs_source *wfs_source_ref(wfs_source *source)
{
    wfs_refs_take(&source->refs);
    return source;
}

static void close_file(wfs_source *source)
{
    if (source->probe && source->probe != MAP_FAILED)
        munmap(source->probe, source->stamp.size);
    if (source->direct_fd >= 0)
        close(source->direct_fd);
    if (source->fd >= 0)
        close(source->fd);
    source->probe = NULL;
    source->direct_fd = NOT_TRIED;
    source->fd = -1;
}

void wfs_source_unref(wfs_source *source)
{
    if (!source || !wfs_refs_drop(&source->refs))
        return;
    wfs_cache_forget(source);
    close_file(source);
    wfs_watch_unref(source->watch);
    pthread_mutex_destroy(&source->lock);
    free(source);
}

bool wfs_source_is_shared(const wfs_source *source)
{
    return source->refs > 1;
}

const char *wfs_source_path(const wfs_source *source)
{
    return source->path;
}

const wfs_stamp *wfs_source_stamp(const wfs_source *source)
{
    return &source->stamp;
}

uint64_t wfs_source_size(const wfs_source *source)
{
    return source->stamp.size;
}

static int fail_replaced(const wfs_source *source, wfs_error *error)
{
    return wfs_fail(error, ESTALE, "%s: changed or removed since it was listed; open it again",
                    source->path);
}

/* Changes the count of holds without the lock, unless that would open or close the file. */
static bool adjust_holds(wfs_source *source, size_t least, size_t change)
{
    for (size_t holds = source->holds; holds >= least;)
        if (atomic_compare_exchange_weak(&source->holds, &holds, holds + change))
            return true;
    return false;
}

int wfs_source_hold(wfs_source *source, wfs_error *error)
{
    if (adjust_holds(source, 1, 1))
        return source->fd;
    WFS_LOCK(&source->lock);
    if (source->holds == 0) {
        /* O_NONBLOCK, in case a FIFO has taken the file's place. */
        WFS_AUTOCLOSE int fd = open(source->path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
        struct stat status;
        if (fd < 0 && errno == ENOENT)
            return fail_replaced(source, error);
        if (fd < 0 || fstat(fd, &status) < 0)
            return wfs_fail(error, errno, "%s: %m", source->path);
        if (!source->was_opened && may_be_this_version(source, &status))
            open_first(source, fd);
        if (!is_this_version(source, fd, &status))
            return fail_replaced(source, error);
        source->fd = wfs_steal_fd(&fd);
    }
    source->holds++;
    return source->fd;
}

void wfs_source_release(wfs_source *source)
{
    if (adjust_holds(source, 2, (size_t)-1))
        return;
    WFS_LOCK(&source->lock);
    if (--source->holds == 0)
        close_file(source);
}

int wfs_source_descriptor(const wfs_source *source)
{
    return source->fd;
}

wfs_watch *wfs_source_watch(wfs_source *source)
{
    return source->watch;
}

int wfs_source_check_path(wfs_source *source, wfs_error *error)
{
    struct stat status;
    if (stat(source->path, &status) < 0 || !is_still_this_version(source, -1, &status))
        return fail_replaced(source, error);
    return 0;
}

int wfs_source_verify(wfs_source *source, wfs_error *error)
{
    struct stat status;
    if (fstat(source->fd, &status) < 0)
        return wfs_fail(error, EIO, "%s: %m", source->path);
    if (!is_still_this_version(source, source->fd, &status))
        return wfs_fail(error, EIO, "%s: changed while it was being read", source->path);
    return 0;
}

int wfs_source_present_stamp(wfs_source *source, wfs_stamp *stamp, wfs_error *error)
{
    WFS_TRY(wfs_source_verify(source, error));
    *stamp = source->stamp;
    stamp->changed = source->changed;
    return 0;
}

static int fail_read(wfs_source *source, uint64_t offset, ssize_t result, wfs_error *error)
{
    if (result < 0)
        return wfs_fail(error, errno == EFAULT ? EFAULT : EIO, "%s: cannot read at byte %ju: %m",
                        source->path, (uintmax_t)offset);
    WFS_TRY(wfs_source_verify(source, error));
    return wfs_fail(error, EIO, "%s: truncated: there is nothing to read at byte %ju", source->path,
                    (uintmax_t)offset);
}

static int read_held(wfs_source *source, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error)
{
    for (size_t got = 0;;) {
        for (; count && got >= vectors->iov_len; vectors++, count--)
            got -= vectors->iov_len;
        if (!count)
            return wfs_source_verify(source, error);
        vectors->iov_base = (char *)vectors->iov_base + got;
        vectors->iov_len -= got;
        ssize_t n = TEMP_FAILURE_RETRY(
            preadv(source->fd, vectors, (int)wfs_min(count, IOV_MAX), (off_t)offset));
        if (n <= 0)
            return fail_read(source, offset, n, error);
        got = (size_t)n;
        offset += got;
    }
}

int wfs_source_readv(wfs_source *source, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error)
{
    WFS_TRY(wfs_source_hold(source, error));
    int result = read_held(source, offset, vectors, count, error);
    wfs_source_release(source);
    return result;
}

int wfs_source_read(wfs_source *source, uint64_t offset, void *to, size_t length, wfs_error *error)
{
    struct iovec vector = {to, length};
    return wfs_source_readv(source, offset, &vector, 1, error);
}

static int direct_descriptor(wfs_source *source)
{
    if (source->direct_fd != NOT_TRIED)
        return source->direct_fd;
    WFS_LOCK(&source->lock);
    if (source->direct_fd == NOT_TRIED) {
        /* Through the descriptor, since the path may name another file by now. */
        char path[32];
        snprintf(path, sizeof(path), "/proc/self/fd/%d", source->fd);
        source->direct_fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    }
    return source->direct_fd;
}

int wfs_source_read_direct(wfs_source *source, uint64_t offset, void *to, size_t length,
                           wfs_error *error)
{
    int fd = direct_descriptor(source);
    size_t room = wfs_round_up(length, WFS_DIRECT_ALIGNMENT);
    for (size_t got = 0; got < length;) {
        if (fd < 0 || got % WFS_DIRECT_ALIGNMENT)
            return 1;
        ssize_t n =
            TEMP_FAILURE_RETRY(pread(fd, (char *)to + got, room - got, (off_t)(offset + got)));
        if (n < 0 && errno == EINVAL)
            return 1;
        if (n <= 0)
            return fail_read(source, offset + got, n, error);
        got += (size_t)n;
    }
    return wfs_source_verify(source, error);
}

static char *probe_mapping(wfs_source *source)
{
    if (source->probe)
        return source->probe;
    WFS_LOCK(&source->lock);
    if (!source->probe)
        source->probe = mmap(NULL, source->stamp.size, PROT_READ, MAP_SHARED, source->fd, 0);
    return source->probe;
}

/* mincore rather than cachestat, which sees nothing through overlayfs. To a user who may not write
 * the file, mincore says that everything is cached. */
bool wfs_source_is_cached(wfs_source *source, uint64_t offset, uint64_t length)
{
    char *probe = probe_mapping(source);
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
