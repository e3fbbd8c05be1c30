#include "source/stores/fetched/blob.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>

#include "base/clock.h"
#include "base/size.h"
#include "source/cache/handover.h"
#include "source/interrupt.h"
#include "source/stores/content_hash.h"

/* It stays in the processor's cache between the copy, the hash and the write. */
#define WINDOW WFS_MIB
/* Seconds of work that a kill may cost. */
#define MARK_PERIOD 1.0

typedef struct writer {
    const wfs_remote_entry *entry;
    char *blob;
    char *path; /* while it is incomplete */
    char *window;
    int lock;
    int fd;
    wfs_source *source;
    wfs_content_hash hash;
    uint64_t length; /* written, and hashed */
    _Atomic uint64_t *done;
} writer;

/* Closing alone would leave it locked for as long as a child that was forked meanwhile lives. */
static void writer_clear(writer *self)
{
    wfs_source_unref(self->source);
    wfs_cleanup_close(&self->fd);
    if (self->lock >= 0)
        flock(self->lock, LOCK_UN);
    wfs_cleanup_close(&self->lock);
    free(self->blob);
    free(self->path);
    free(self->window);
}

static int take_lock(writer *self, wfs_error *error)
{
    const wfs_folder *folder = &self->entry->site->folder;
    WFS_AUTOFREE char *path = wfs_folder_lock_of(folder, self->blob);
    if (!path)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_folder_make_room(folder, path, error));
    while (!wfs_is_interrupted()) {
        WFS_AUTOCLOSE int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664);
        bool is_locked = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0;
        if (!is_locked && errno != EWOULDBLOCK)
            return wfs_fail(error, errno, "%s: %m", path);
        /* Some versions of Python's filelock remove the file as they unlock it. */
        struct stat status;
        if (is_locked && fstat(fd, &status) == 0 && status.st_nlink) {
            self->lock = wfs_steal_fd(&fd);
            return 0;
        }
        wfs_sleep(WFS_INTERRUPT_PERIOD);
    }
    return wfs_fail_interrupted(error, self->entry->name);
}

static void count_window(writer *self, size_t length)
{
    if (wfs_has_content_hash(&self->entry->file))
        wfs_content_hash_add(&self->hash, self->window, length);
    self->length += length;
    *self->done += length;
}

static void start_over(writer *self)
{
    *self->done -= self->length;
    self->length = 0;
    wfs_content_hash_start(&self->hash, &self->entry->file);
}

static int resume(writer *self, wfs_error *error)
{
    uint64_t size = self->entry->file.size;
    uint64_t mark;
    start_over(self);
    if (pread(self->fd, &mark, sizeof(mark), (off_t)size) != sizeof(mark) || mark > size)
        return 0;
    while (self->length < mark) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, self->entry->name);
        size_t wanted = wfs_min(WINDOW, mark - self->length);
        ssize_t length = pread(self->fd, self->window, wanted, (off_t)self->length);
        if (length <= 0)
            break;
        count_window(self, (size_t)length);
    }
    return 0;
}

/* After a flush that fails, a later one may succeed without the bytes, so the file is given up. */
static int set_mark(const writer *self, wfs_error *error)
{
    if (fdatasync(self->fd) != 0) {
        int result = wfs_fail(error, errno, "%s: %m", self->path);
        unlink(self->path);
        return result;
    }
    if (pwrite(self->fd, &self->length, sizeof(self->length), (off_t)self->entry->file.size) < 0)
        return wfs_fail(error, errno, "%s: %m", self->path);
    return 0;
}

static int copy_rest(writer *self, wfs_error *error)
{
    uint64_t size = self->entry->file.size;
    wfs_source_announce(self->source, self->length, size - self->length);
    for (double marked = wfs_now(); self->length < size;) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, self->entry->name);
        size_t wanted = wfs_min(WINDOW, size - self->length);
        WFS_TRY(wfs_source_read(self->source, self->length, self->window, wanted, error));
        ssize_t length = pwrite(self->fd, self->window, wanted, (off_t)self->length);
        if (length < 0)
            return wfs_fail(error, errno, "%s: %m", self->path);
        /* The disk works meanwhile, so that a flush has little to wait for. */
        sync_file_range(self->fd, (off_t)self->length, length, SYNC_FILE_RANGE_WRITE);
        count_window(self, (size_t)length);
        if (wfs_now() - marked > MARK_PERIOD) {
            WFS_TRY(set_mark(self, error));
            marked = wfs_now();
        }
    }
    return 0;
}

static int fetch_rest(writer *self, wfs_remote_use use, wfs_error *error)
{
    wfs_source_unref(self->source);
    self->source = wfs_remote_source_new(self->entry, use, error);
    if (!self->source)
        return wfs_fail_with(error, error);
    WFS_TRY(wfs_source_hold(self->source, error));
    int result = copy_rest(self, error);
    wfs_source_release(self->source);
    if (result == 0)
        return 0;
    if (result == -ESTALE || !self->length)
        unlink(self->path);
    else
        set_mark(self, NULL);
    return result;
}

static bool is_right(writer *self)
{
    const wfs_remote_file *file = &self->entry->file;
    return !wfs_has_content_hash(file) || wfs_content_hash_matches(&self->hash, file);
}

static int give_name(writer *self, wfs_error *error)
{
    if (ftruncate(self->fd, (off_t)self->length) != 0 || fsync(self->fd) != 0 ||
        rename(self->path, self->blob) != 0) {
        int result = wfs_fail(error, errno, "%s: %m", self->path);
        unlink(self->path);
        return result;
    }
    /* It stands for the remote file from here on, so nobody should edit it through its link. */
    if (!self->entry->site->folder.commit)
        fchmod(self->fd, 0400);
    return 0;
}

/* What the cache has from a load is used if it is most of the file, and then dropped. */
static int write_blob(writer *self, wfs_error *error)
{
    const wfs_remote_entry *entry = self->entry;
    WFS_TRY(wfs_folder_make_room(&entry->site->folder, self->path, error));
    self->fd = open(self->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (self->fd < 0)
        return wfs_fail(error, errno, "%s: %m", self->path);
    WFS_TRY(resume(self, error));
    bool is_cached = wfs_cache_bytes_of(&entry->identity) > entry->file.size / 2;
    bool has_old_bytes = is_cached || self->length;
    WFS_TRY(fetch_rest(self, is_cached ? WFS_FETCH_THROUGH_CACHE : WFS_FETCH_PAST_CACHE, error));
    bool matches = is_right(self);
    wfs_cache_drop(&entry->identity);
    if (!matches && has_old_bytes) {
        start_over(self);
        WFS_TRY(fetch_rest(self, WFS_FETCH_PAST_CACHE, error));
        matches = is_right(self);
    }
    if (matches)
        return give_name(self, error);
    unlink(self->path);
    return wfs_fail(error, EIO,
                    "%s: what arrived does not have the hash %s, and was not kept; fetch it again, "
                    "and check any mirror or proxy",
                    entry->name, entry->file.version);
}

static bool is_there(const wfs_remote_entry *entry, _Atomic uint64_t *done)
{
    WFS_AUTOCLOSE int fd =
        wfs_folder_open_copy(&entry->site->folder, entry->below, &entry->file, &entry->identity);
    if (fd >= 0)
        *done += entry->file.size;
    return fd >= 0;
}

/* The Hub hides hashes from those who may not read, and says why when they try. */
static int fail_without_hash(writer *self, wfs_error *error)
{
    self->source = wfs_remote_source_new(self->entry, WFS_FETCH_PAST_CACHE, error);
    if (!self->source)
        return wfs_fail_with(error, error);
    WFS_TRY(wfs_source_read(self->source, 0, self->window, self->entry->file.size > 0, error));
    return wfs_fail(error, ENOTSUP, "%s: the Hub does not tell its hash, so it cannot be verified",
                    self->entry->name);
}

int wfs_blob_fetch(const wfs_remote_entry *entry, _Atomic uint64_t *done, wfs_error *error)
{
    if (is_there(entry, done))
        return 0;
    WFS_AUTO(writer) self = {.entry = entry, .lock = -1, .fd = -1, .done = done};
    self.blob = wfs_folder_blob(&entry->site->folder, &entry->file, &entry->identity);
    self.path = self.blob ? wfs_folder_incomplete(self.blob) : NULL;
    self.window = malloc(WINDOW);
    if (!self.path || !self.window)
        return wfs_fail_memory(error);
    if (entry->file.version_kind == WFS_VERSION_COMMIT)
        return fail_without_hash(&self, error);
    WFS_TRY(take_lock(&self, error));
    return is_there(entry, done) ? 0 : write_blob(&self, error);
}
