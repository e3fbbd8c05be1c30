#include "source/cache/block_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/cleanup.h"

#define RECORDED 1

typedef struct partial_name {
    char text[sizeof(wfs_digest) + sizeof(".partial")];
} partial_name;

static partial_name partial_name_of(const wfs_block_file *file)
{
    partial_name name;
    snprintf(name.text, sizeof(name.text), "%s.partial", file->name.text);
    return name;
}

static size_t block_count(const wfs_block_file *file)
{
    return wfs_divide_up(file->size, WFS_BLOCK_SIZE);
}

/* The record shares no page with the data. */
static off_t record_offset(const wfs_block_file *file, size_t block)
{
    return (off_t)(block_count(file) * WFS_BLOCK_SIZE + block);
}

static off_t size_of(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_size : -1;
}

static int set_lock(int fd, short type, off_t start, size_t length)
{
    struct flock lock = {.l_type = type, .l_start = start, .l_len = (off_t)length};
    return fcntl(fd, F_OFD_SETLK, &lock);
}

/* One of another size was left by a crash in the middle of finishing it, or has been damaged. */
static bool open_whole(wfs_block_file *file, int directory)
{
    WFS_AUTOCLOSE int fd = openat(directory, file->name.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0)
        return false;
    if (size_of(fd) != (off_t)file->size) {
        unlinkat(directory, file->name.text, 0);
        return false;
    }
    file->reader = wfs_steal_fd(&fd);
    file->is_whole = true;
    return true;
}

static void open_partial(wfs_block_file *file, int directory)
{
    partial_name name = partial_name_of(file);
    off_t size = record_offset(file, block_count(file));
    /* Passing `ulimit -f` would raise SIGXFSZ. */
    struct rlimit most;
    if (getrlimit(RLIMIT_FSIZE, &most) != 0 || (rlim_t)size > most.rlim_cur)
        return;
    struct stat status;
    bool exists = fstatat(directory, name.text, &status, AT_SYMLINK_NOFOLLOW) == 0;
    if (exists && status.st_size != size) {
        unlinkat(directory, name.text, 0);
        exists = false;
    }
    int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW | (exists ? 0 : O_CREAT | O_EXCL);
    WFS_AUTOCLOSE int writer = openat(directory, name.text, flags, 0600);
    if (writer < 0 || (!exists && ftruncate(writer, size) != 0))
        return;
    file->reader = openat(directory, name.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (file->reader >= 0)
        file->writer = wfs_steal_fd(&writer);
}

wfs_block_file wfs_block_file_open(const wfs_digest *name, uint64_t size)
{
    wfs_block_file file = {.reader = -1, .writer = -1, .size = size, .name = *name};
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    if (lock.fd < 0)
        return file;
    if (!open_whole(&file, lock.fd))
        open_partial(&file, lock.fd);
    if (file.reader >= 0) {
        set_lock(file.reader, F_RDLCK, WFS_CACHE_IN_USE_BYTE, 1);
        wfs_cache_mark_use(&lock, name->text);
    }
    return file;
}

void wfs_block_file_close(wfs_block_file *file)
{
    wfs_cleanup_close(&file->reader);
    wfs_cleanup_close(&file->writer);
    *file = WFS_NO_BLOCK_FILE;
}

static bool is_recorded(const wfs_block_file *file, size_t block)
{
    char mark;
    ssize_t length = pread(file->reader, &mark, 1, record_offset(file, block));
    if (length == 0)
        return size_of(file->reader) == (off_t)file->size; /* it has been finished */
    return length == 1 && mark == RECORDED;
}

wfs_claim wfs_block_file_claim(const wfs_block_file *file, size_t block)
{
    if (file->reader < 0)
        return WFS_CLAIM_IMPOSSIBLE;
    if (file->is_whole || is_recorded(file, block))
        return WFS_CLAIM_NEEDLESS;
    if (file->writer < 0)
        return WFS_CLAIM_IMPOSSIBLE;
    if (set_lock(file->writer, F_WRLCK, record_offset(file, block), 1) != 0)
        return errno == EAGAIN || errno == EACCES ? WFS_CLAIM_TAKEN : WFS_CLAIM_IMPOSSIBLE;
    if (!is_recorded(file, block))
        return WFS_CLAIM_GRANTED;
    wfs_block_file_unclaim(file, block, 1);
    return WFS_CLAIM_NEEDLESS;
}

void wfs_block_file_unclaim(const wfs_block_file *file, size_t first, size_t count)
{
    if (count)
        set_lock(file->writer, F_UNLCK, record_offset(file, first), count);
}

bool wfs_block_file_write(const wfs_block_file *file, size_t first, const void *bytes,
                          size_t length)
{
    return pwrite(file->writer, bytes, length, (off_t)(first * WFS_BLOCK_SIZE)) == (ssize_t)length;
}

bool wfs_block_file_flush(const wfs_block_file *file)
{
    return fdatasync(file->writer) == 0;
}

/* A mark that cannot be written only costs a second fetch. */
void wfs_block_file_record(const wfs_block_file *file, size_t first, size_t count)
{
    char marks[256];
    memset(marks, RECORDED, sizeof(marks));
    for (size_t done = 0; done < count; done += sizeof(marks)) {
        size_t length = wfs_min(sizeof(marks), count - done);
        if (pwrite(file->writer, marks, length, record_offset(file, first + done)) < 0)
            return;
    }
}

static bool is_all_recorded(const wfs_block_file *file)
{
    char marks[4096];
    for (size_t first = 0; first < block_count(file); first += sizeof(marks)) {
        size_t count = wfs_min(sizeof(marks), block_count(file) - first);
        if (pread(file->reader, marks, count, record_offset(file, first)) != (ssize_t)count)
            return false;
        for (size_t i = 0; i < count; i++)
            if (marks[i] != RECORDED)
                return false;
    }
    return true;
}

void wfs_block_file_finish(const wfs_block_file *file)
{
    if (!is_all_recorded(file))
        return;
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    partial_name name = partial_name_of(file);
    /* The user may have emptied the cache, and the name be another process's new file. */
    struct stat ours;
    struct stat named;
    if (fstat(file->writer, &ours) != 0 || fstatat(lock.fd, name.text, &named, 0) != 0 ||
        ours.st_ino != named.st_ino)
        return;
    if (renameat(lock.fd, name.text, lock.fd, file->name.text) == 0 &&
        ftruncate(file->writer, (off_t)file->size) != 0)
        unlinkat(lock.fd, file->name.text, 0);
}

bool wfs_block_file_read(const wfs_block_file *file, uint64_t offset, void *to, size_t length)
{
    return pread(file->reader, to, length, (off_t)offset) == (ssize_t)length;
}
