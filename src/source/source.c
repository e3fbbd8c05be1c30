#include "source/source.h"

#include <assert.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "base/path.h"
#include "base/size.h"
#include "base/text.h"
#include "base/waits.h"
#include "os/memory_cache.h"
#include "os/prefetch_mark.h"
#include "source/interrupt.h"
#include "source/streams.h"

/* Bytes that are read at a time into a copy in memory. */
#define COPY_STEP (8 * WFS_MIB)
/* A smaller file takes only a few reads anyway. */
#define LEAST_STREAMED (8 * WFS_MIB)

struct wfs_source {
    wfs_refs refs;
    const wfs_source_kind *kind;
    void *self;
    wfs_stamp stamp;
    pthread_mutex_t lock; /* guards the first hold and the last release */
    atomic_size_t holds;
    /* What has the descriptor. For a local source that is SELF. Any other owns it, and has it from
     * when its content is whole until the last release. */
    _Atomic(wfs_local_file *) file;
    /* Of a local source, from wfs_source_stream until the last release. */
    _Atomic(wfs_streams *) streams;
    _Atomic enum {
        NOT_ASKED,
        SEEKS_WELL,
        NEEDS_STREAMS
    } file_system;
    void *owner;
    void (*release_owner)(void *owner);
    char path[];
};

static int read_local(void *self, uint64_t offset, struct iovec *vectors, size_t count,
                      wfs_error *error)
{
    return wfs_local_file_read(self, offset, vectors, count, error);
}

static int check_local(void *self, wfs_error *error)
{
    return wfs_local_file_check_path(self, error);
}

static void free_local(void *self)
{
    wfs_local_file_free(self);
}

static int open_local(void *self, wfs_error *error)
{
    return wfs_local_file_open(self, error);
}

static void close_local(void *self)
{
    wfs_local_file_close(self);
}

static const wfs_source_kind local_kind = {.read = read_local,
                                           .check = check_local,
                                           .free = free_local,
                                           .open = open_local,
                                           .close = close_local};

wfs_source *wfs_source_of_kind(const wfs_source_kind *kind, void *self, const char *path,
                               const wfs_stamp *stamp)
{
    wfs_source *source = malloc(sizeof(*source) + strlen(path) + 1);
    if (!source) {
        kind->free(self);
        return NULL;
    }
    *source = (wfs_source){.refs = 1, .kind = kind, .self = self, .stamp = *stamp};
    if (kind == &local_kind)
        source->file = self;
    pthread_mutex_init(&source->lock, NULL);
    memcpy(source->path, path, strlen(path) + 1);
    return source;
}

static wfs_source *new_local(const char *path, const char *name, const wfs_stamp *stamp)
{
    wfs_local_file *file = wfs_local_file_new(path, name, stamp);
    return file ? wfs_source_of_kind(&local_kind, file, name, stamp) : NULL;
}

wfs_source *wfs_source_new(const char *path, const wfs_stamp *stamp)
{
    return new_local(path, path, stamp);
}

wfs_source *wfs_source_adopt(const char *path, const wfs_stamp *stamp, int fd)
{
    wfs_local_file *file = wfs_local_file_adopt(path, stamp, fd);
    wfs_source *source = file ? wfs_source_of_kind(&local_kind, file, path, stamp) : NULL;
    if (source)
        source->holds = 1;
    return source;
}

static wfs_source *find_local(const char *path, const char *name, wfs_error *error)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return wfs_fail_null(error, errno, "%s: %m", name);
    if (!S_ISREG(status.st_mode))
        return wfs_fail_null(error, EINVAL, "%s: not a regular file", name);
    wfs_stamp stamp = wfs_stamp_of(&status);
    wfs_source *source = new_local(path, name, &stamp);
    return source ? source : wfs_fail_memory_null(error);
}

wfs_source *wfs_source_find(const char *path, wfs_error *error)
{
    return find_local(path, path, error);
}

wfs_source *wfs_source_find_at(int directory, const char *directory_path, const char *file,
                               wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_format("/proc/self/fd/%d/%s", directory, file);
    WFS_AUTOFREE char *name = wfs_path_join(directory_path, file);
    if (!path || !name)
        return wfs_fail_memory_null(error);
    return find_local(path, name, error);
}

wfs_source *wfs_source_ref(wfs_source *source)
{
    wfs_refs_take(&source->refs);
    return source;
}

static void close_source(wfs_source *source)
{
    wfs_streams_free(atomic_exchange(&source->streams, NULL));
    if (!wfs_source_is_local(source))
        wfs_local_file_free(atomic_exchange(&source->file, NULL));
    if (source->kind->close)
        source->kind->close(source->self);
}

void wfs_source_unref(wfs_source *source)
{
    if (!source || !wfs_refs_drop(&source->refs))
        return;
    wfs_cache_forget(source);
    if (source->holds)
        close_source(source);
    source->kind->free(source->self);
    if (source->owner)
        source->release_owner(source->owner);
    pthread_mutex_destroy(&source->lock);
    free(source);
}

bool wfs_source_is_shared(const wfs_source *source)
{
    return source->refs > 1;
}

void wfs_source_set_owner(wfs_source *source, void *owner, void (*release)(void *owner))
{
    assert(!source->owner && !wfs_source_is_shared(source));
    source->owner = owner;
    source->release_owner = release;
}

void *wfs_source_owner(const wfs_source *source)
{
    return source->owner;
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

bool wfs_source_has_high_latency(const wfs_source *source)
{
    return source->streams || (source->kind->has_high_latency && !source->file);
}

bool wfs_source_is_local(const wfs_source *source)
{
    return source->kind == &local_kind;
}

/* Takes over FD, even on failure. Of two threads that fetch at once, the first one's file stays. */
static int keep_whole(wfs_source *source, int fd, wfs_error *error)
{
    struct stat status;
    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size != source->stamp.size) {
        close(fd);
        return wfs_fail(error, EIO, "%s: its fetched copy has another size", source->path);
    }
    wfs_stamp stamp = wfs_stamp_of(&status);
    wfs_local_file *file = wfs_local_file_adopt(source->path, &stamp, fd);
    if (!file)
        return wfs_fail_memory(error);
    wfs_local_file *none = NULL;
    if (!atomic_compare_exchange_strong(&source->file, &none, file))
        wfs_local_file_free(file);
    return 0;
}

static int open_source(wfs_source *source, wfs_error *error)
{
    const wfs_source_kind *kind = source->kind;
    if (kind->open)
        WFS_TRY(kind->open(source->self, error));
    int fd = kind->find_whole ? kind->find_whole(source->self) : -1;
    /* If that is of no use, reads still work. */
    if (fd >= 0)
        keep_whole(source, fd, NULL);
    return 0;
}

/* Changes the count of holds without the lock, unless that would open or close the source. */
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
        return 0;
    WFS_LOCK(&source->lock);
    if (source->holds == 0)
        WFS_TRY(open_source(source, error));
    source->holds++;
    return 0;
}

void wfs_source_release(wfs_source *source)
{
    if (adjust_holds(source, 2, (size_t)-1))
        return;
    WFS_LOCK(&source->lock);
    assert(source->holds > 0);
    if (--source->holds == 0)
        close_source(source);
}

int wfs_source_check_path(wfs_source *source, wfs_error *error)
{
    return source->kind->check(source->self, error);
}

int wfs_source_verify(wfs_source *source, wfs_error *error)
{
    wfs_local_file *file = source->file;
    return file ? wfs_local_file_verify(file, error) : 0;
}

int wfs_source_stream(wfs_source *source, unsigned count, wfs_error *error)
{
    assert(source->holds > 0);
    uint64_t size = source->stamp.size;
    if (!wfs_source_is_local(source) || size < LEAST_STREAMED || size > WFS_MAX_OBJECT_SIZE)
        return 0;
    int fd = wfs_source_descriptor(source);
    if (source->file_system == NOT_ASKED)
        source->file_system =
            wfs_streams_suit(fd, source->stamp.device) ? NEEDS_STREAMS : SEEKS_WELL;
    if (source->file_system == SEEKS_WELL || source->streams ||
        wfs_local_file_is_surely_cached(source->file) || wfs_has_prefetch_mark(fd))
        return 0;
    WFS_LOCK(&source->lock);
    if (!source->streams)
        source->streams = wfs_streams_new(fd, source->path, size, count, error);
    return source->streams ? 0 : -ENOMEM;
}

/* A change of the file is the better explanation of a read that has failed. */
static int read_streamed(wfs_source *source, uint64_t offset, const struct iovec *vectors,
                         size_t count, wfs_error *error)
{
    wfs_streams *streams = source->streams;
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; offset += vectors[i++].iov_len)
        result = wfs_object_read(streams->object, offset, vectors[i].iov_base, vectors[i].iov_len,
                                 error);
    WFS_TRY(wfs_source_verify(source, error));
    return result;
}

static int read_held(wfs_source *source, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error)
{
    wfs_local_file *file = source->file;
    bool is_near = source->kind->is_memory || (file && !source->streams);
    WFS_TIME_READ(is_near ? WFS_WAIT_DISK : WFS_WAIT_NETWORK);
    if (file && !source->streams)
        return wfs_local_file_read(file, offset, vectors, count, error);
    uint64_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += vectors[i].iov_len;
    if (!length)
        return 0;
    if (!wfs_within(offset, length, source->stamp.size))
        return wfs_fail(error, EIO, "%s: truncated: there is nothing to read at byte %ju",
                        source->path, (uintmax_t)wfs_max(offset, source->stamp.size));
    if (file)
        return read_streamed(source, offset, vectors, count, error);
    return source->kind->read(source->self, offset, vectors, count, error);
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

void wfs_source_announce(wfs_source *source, uint64_t offset, uint64_t length)
{
    wfs_streams *streams = source->streams;
    if (streams)
        wfs_object_announce(streams->object, offset, length);
    else if (source->kind->announce && length && !source->file)
        source->kind->announce(source->self, offset, length);
}

int wfs_source_descriptor(const wfs_source *source)
{
    wfs_local_file *file = source->file;
    return file ? wfs_local_file_descriptor(file) : -1;
}

/* Returns a descriptor. It is written rather than mapped, so that a lack of memory is an error. */
static int copy_into_memory(wfs_source *source, wfs_error *error)
{
    uint64_t size = source->stamp.size;
    WFS_AUTOFREE char *buffer = malloc(wfs_min(size, COPY_STEP) + 1);
    if (!buffer)
        return wfs_fail_memory(error);
    WFS_AUTOCLOSE int fd = memfd_create("weightfs-source", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return wfs_fail(error, errno, "%s: cannot be kept in memory: %m", source->path);
    wfs_source_announce(source, 0, size);
    for (uint64_t at = 0; at < size;) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, source->path);
        size_t length = wfs_min(size - at, COPY_STEP);
        WFS_TRY(wfs_source_read(source, at, buffer, length, error));
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, buffer, length));
        if (written < 0)
            return wfs_fail(error, errno, "%s: cannot be kept in memory: %m", source->path);
        at += (uint64_t)written;
    }
    /* A service knows a sealed file by its content, so that two such copies count as one. */
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) < 0)
        return wfs_fail(error, errno, "%s: cannot be kept in memory: %m", source->path);
    return wfs_steal_fd(&fd);
}

int wfs_source_fetch(wfs_source *source, wfs_error *error)
{
    assert(source->holds > 0);
    if (source->file)
        return wfs_source_descriptor(source);
    int fd = -ENOTSUP;
    if (source->kind->fetch_whole)
        fd = source->kind->fetch_whole(source->self, error);
    if (fd == -ENOTSUP)
        fd = copy_into_memory(source, error);
    WFS_TRY(fd);
    WFS_TRY(keep_whole(source, fd, error));
    return wfs_source_descriptor(source);
}

int wfs_source_present_stamp(wfs_source *source, wfs_stamp *stamp, wfs_error *error)
{
    assert(source->file);
    return wfs_local_file_present_stamp(source->file, stamp, error);
}

wfs_watch *wfs_source_watch(wfs_source *source)
{
    return wfs_source_is_local(source) ? wfs_local_file_watch(source->self) : NULL;
}

int wfs_source_read_direct(wfs_source *source, uint64_t offset, void *to, size_t length,
                           wfs_error *error)
{
    wfs_local_file *file = source->file;
    if (!file || source->streams)
        return -ENOTSUP;
    WFS_TIME_READ(WFS_WAIT_DISK);
    return wfs_local_file_read_direct(file, offset, to, length, error);
}

bool wfs_source_is_cached(wfs_source *source, uint64_t offset, uint64_t length)
{
    wfs_local_file *file = source->file;
    if (source->kind->is_memory)
        return true;
    return file && !source->streams && wfs_local_file_is_cached(file, offset, length);
}
