#include "source/stores/fetched/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>

#include "base/cleanup.h"
#include "base/path.h"

/* Of an identity. With all 64, a blob would seem to be named after its content's SHA-256. */
#define BLOB_DIGITS 32

void wfs_folder_clear(wfs_folder *folder)
{
    free(folder->path);
    free(folder->locks);
}

int wfs_folder_init(wfs_folder *folder, const char *root, wfs_error *error)
{
    errno = 0;
    WFS_AUTOFREE char *cache = wfs_cache_path();
    if (!cache && errno != ENOMEM)
        return 0;
    WFS_AUTOFREE char *top = cache ? wfs_path_from(cache, "../fetched") : NULL;
    if (!top)
        return wfs_fail_memory(error);
    int scheme = (int)strcspn(root, ":");
    folder->path = wfs_format("%s/%.*s--%s", top, scheme, root, root + scheme + strlen("://"));
    folder->locks = folder->path ? wfs_path_join(folder->path, "locks") : NULL;
    return folder->locks ? 0 : wfs_fail_memory(error);
}

char *wfs_folder_blob(const wfs_folder *folder, const wfs_remote_file *file,
                      const wfs_digest *identity)
{
    if (folder->commit)
        return wfs_format("%s/blobs/%s", folder->path, file->version);
    return wfs_format("%s/blobs/%.*s", folder->path, BLOB_DIGITS, identity->text);
}

static int open_whole(const char *path, uint64_t size)
{
    WFS_AUTOCLOSE int fd = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0 || !S_ISREG(status.st_mode) ||
        (uint64_t)status.st_size != size)
        return -1;
    return wfs_steal_fd(&fd);
}

int wfs_folder_open_copy(const wfs_folder *folder, const char *below, const wfs_remote_file *file,
                         const wfs_digest *identity)
{
    WFS_AUTOFREE char *blob = folder->path ? wfs_folder_blob(folder, file, identity) : NULL;
    int fd = open_whole(blob, file->size);
    if (fd >= 0 || !folder->commit)
        return fd;
    /* Where a file system has no links, huggingface_hub moves the blob into the snapshot. */
    WFS_AUTOFREE char *moved =
        wfs_format("%s/snapshots/%s/%s", folder->path, folder->commit, below);
    return open_whole(moved, file->size);
}

char *wfs_folder_lock_of(const wfs_folder *folder, const char *blob)
{
    return wfs_format("%s/%s.lock", folder->locks, wfs_path_name(blob));
}

char *wfs_folder_incomplete(const char *blob)
{
    return wfs_format("%s.weightfs.incomplete", blob);
}

bool wfs_folder_is_fetching(const wfs_folder *folder, const wfs_remote_file *file,
                            const wfs_digest *identity, double seconds)
{
    WFS_AUTOFREE char *blob = folder->path ? wfs_folder_blob(folder, file, identity) : NULL;
    WFS_AUTOFREE char *incomplete = blob ? wfs_folder_incomplete(blob) : NULL;
    struct stat status;
    if (!incomplete || stat(incomplete, &status) != 0 ||
        difftime(time(NULL), status.st_mtime) > seconds)
        return false;
    WFS_AUTOFREE char *lock = wfs_folder_lock_of(folder, blob);
    WFS_AUTOCLOSE int fd = lock ? open(lock, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    if (flock(fd, LOCK_SH | LOCK_NB) != 0)
        return errno == EWOULDBLOCK;
    /* A child that was forked meanwhile would keep it. */
    flock(fd, LOCK_UN);
    return false;
}

int wfs_folder_make_room(const wfs_folder *folder, const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *above = strdup(path);
    if (!above)
        return wfs_fail_memory(error);
    for (char *slash = above; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(above, folder->commit ? 0777 : 0700) != 0 && errno != EEXIST)
            return wfs_fail(error, errno, "%s: %m", above);
    }
    return 0;
}

/* Beside the blobs, since a stray file in a snapshot or under refs/ would be taken for content.
 * Containers that share the folder may have the same pid. */
static char *new_scratch_name(const wfs_folder *folder)
{
    uint64_t unique;
    if (getrandom(&unique, sizeof(unique), 0) != sizeof(unique))
        return NULL;
    return wfs_format("%s/blobs/%jx.incomplete", folder->path, (uintmax_t)unique);
}

int wfs_folder_link(const wfs_folder *folder, const char *snapshot, const char *below,
                    const char *blob, uint64_t size, wfs_error *error)
{
    WFS_AUTO(wfs_text) target = {0};
    for (const char *slash = below; (slash = strchr(slash, '/')); slash++)
        wfs_text_puts(&target, "../");
    wfs_text_printf(&target, "../../blobs/%s", wfs_path_name(blob));
    WFS_AUTOFREE char *path = wfs_path_join(snapshot, below);
    if (!path || target.failed)
        return wfs_fail_memory(error);
    WFS_AUTOCLOSE int present = open_whole(path, size);
    if (present >= 0)
        return 0;
    WFS_TRY(wfs_folder_make_room(folder, path, error));
    WFS_AUTOFREE char *scratch = new_scratch_name(folder);
    if (!scratch)
        return wfs_fail_memory(error);
    if (symlink(target.data, scratch) == 0 && rename(scratch, path) == 0)
        return 0;
    int result = wfs_fail(error, errno, "%s: cannot make this link: %m", path);
    unlink(scratch);
    return result;
}

int wfs_folder_set_ref(const wfs_folder *folder, bool keeps_old, wfs_error *error)
{
    if (!folder->commit || strcmp(folder->commit, folder->revision) == 0)
        return 0;
    WFS_AUTOFREE char *path = wfs_format("%s/refs/%s", folder->path, folder->revision);
    WFS_AUTOFREE char *scratch = new_scratch_name(folder);
    if (!path || !scratch)
        return wfs_fail_memory(error);
    /* A cache that has everything may well be read-only. */
    char old[sizeof(wfs_digest)] = "";
    WFS_AUTOCLOSE int present = open(path, O_RDONLY | O_CLOEXEC);
    if (present >= 0 && read(present, old, sizeof(old) - 1) > 0 &&
        (keeps_old || strcmp(old, folder->commit) == 0))
        return 0;
    WFS_TRY(wfs_folder_make_room(folder, path, error));
    WFS_AUTOCLOSE int fd = open(scratch, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 && dprintf(fd, "%s", folder->commit) > 0 && fsync(fd) == 0 &&
        rename(scratch, path) == 0)
        return 0;
    int result = wfs_fail(error, errno, "%s: %m", path);
    unlink(scratch);
    return result;
}
