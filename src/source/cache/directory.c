#include "source/cache/directory.h"

#include <dirent.h>
#include <fcntl.h>
#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "source/http/environment.h"

#define DIGITS (sizeof(wfs_digest) - 1)
/* The directory is measured once for so many bytes, or for a sixteenth of the limit. */
#define LARGEST_PORTION (256 * WFS_MIB)
#define USE_SUFFIX ".used"
#define MAX_DOCUMENT_BYTES (256 * WFS_MIB)

/* Bytes that this process may write before it measures again. */
static _Atomic uint64_t allowance;

wfs_digest wfs_digest_from_bytes(const uint8_t bytes[32])
{
    wfs_digest digest = {0};
    base16_encode_update(digest.text, SHA256_DIGEST_SIZE, bytes);
    return digest;
}

wfs_digest wfs_digest_of(const void *bytes, size_t length)
{
    struct sha256_ctx state;
    uint8_t sum[SHA256_DIGEST_SIZE];
    sha256_init(&state);
    sha256_update(&state, length, bytes);
    sha256_digest(&state, sizeof(sum), sum);
    return wfs_digest_from_bytes(sum);
}

char *wfs_cache_path(void)
{
    const char *cache = wfs_getenv("XDG_CACHE_HOME");
    const char *home = wfs_getenv("HOME");
    if (cache && cache[0] == '/')
        return wfs_format("%s/weightfs/remote", cache);
    return home ? wfs_format("%s/.cache/weightfs/remote", home) : NULL;
}

static void make_directories(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    mkdir(path, 0700);
}

static int open_directory(bool creates)
{
    WFS_AUTOFREE char *path = wfs_cache_path();
    if (!path)
        return -1;
    if (creates && access(path, F_OK) != 0)
        make_directories(path);
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0 || status.st_uid != geteuid())
        return -1;
    if ((status.st_mode & 077) && fchmod(fd, 0700) != 0)
        return -1;
    return wfs_steal_fd(&fd);
}

wfs_cache_lock wfs_cache_lock_take(void)
{
    WFS_AUTOCLOSE int fd = open_directory(true);
    if (fd < 0 || TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) != 0)
        return (wfs_cache_lock){-1};
    return (wfs_cache_lock){wfs_steal_fd(&fd)};
}

/* Closing alone would leave it locked for as long as a child that was forked meanwhile lives. */
void wfs_cache_lock_clear(wfs_cache_lock *lock)
{
    if (lock->fd < 0)
        return;
    flock(lock->fd, LOCK_UN);
    close(wfs_steal_fd(&lock->fd));
}

typedef struct use_name {
    char text[DIGITS + sizeof(USE_SUFFIX)];
} use_name;

static use_name use_name_of(const char *name)
{
    use_name use;
    memcpy(mempcpy(use.text, name, DIGITS), USE_SUFFIX, sizeof(USE_SUFFIX));
    return use;
}

void wfs_cache_mark_use(const wfs_cache_lock *lock, const char *name)
{
    int flags = O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    WFS_AUTOCLOSE int fd = openat(lock->fd, use_name_of(name).text, flags, 0600);
    if (fd >= 0)
        futimens(fd, NULL);
}

struct file {
    char name[DIGITS + 16];
    uint64_t bytes;
    uint64_t used; /* in nanoseconds */
};

typedef struct survey {
    struct file *files;
    size_t count;
    uint64_t bytes;
    uint64_t limit;
} survey;

static void survey_clear(survey *all)
{
    free(all->files);
}

WFS_DEFINE_AUTOPTR(DIR, closedir)

/* Files that are not named as ours are, are neither counted nor dropped. */
static bool take_survey(int directory, uint64_t limit, survey *all)
{
    WFS_AUTOCLOSE int fd = openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    WFS_AUTOPTR(DIR) stream = fd >= 0 ? fdopendir(fd) : NULL;
    if (!stream)
        return false;
    wfs_steal_fd(&fd);
    for (struct dirent *entry; (entry = readdir(stream));) {
        struct stat status;
        struct file file;
        if (strspn(entry->d_name, "0123456789abcdef") != DIGITS ||
            strlen(entry->d_name) >= sizeof(file.name) ||
            wfs_has_suffix(entry->d_name, USE_SUFFIX) ||
            fstatat(directory, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        memcpy(file.name, entry->d_name, strlen(entry->d_name) + 1);
        file.bytes = (uint64_t)status.st_blocks * 512;
        fstatat(directory, use_name_of(file.name).text, &status, AT_SYMLINK_NOFOLLOW);
        file.used = (uint64_t)status.st_mtim.tv_sec * 1000000000 + (uint64_t)status.st_mtim.tv_nsec;
        if (!WFS_APPEND(all->files, all->count, file))
            return false;
        all->bytes += file.bytes;
    }
    all->limit = limit;
    if (limit != WFS_CACHE_LIMIT_AUTO)
        return true;
    struct statvfs disk;
    if (fstatvfs(directory, &disk) != 0)
        return false;
    all->limit = (disk.f_bavail * disk.f_frsize + all->bytes) / 2;
    return true;
}

wfs_cache_usage wfs_cache_measure(uint64_t limit)
{
    WFS_AUTOCLOSE int directory = open_directory(false);
    WFS_AUTO(survey) all = {.limit = limit};
    take_survey(directory, limit, &all);
    return (wfs_cache_usage){.bytes = all.bytes, .files = all.count, .limit = all.limit};
}

static int by_last_use(const void *a, const void *b)
{
    return wfs_compare(((const struct file *)a)->used, ((const struct file *)b)->used);
}

static bool drop_unless_in_use(int directory, const char *name)
{
    WFS_AUTOCLOSE int fd = openat(directory, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    struct flock lock = {.l_type = F_WRLCK, .l_start = WFS_CACHE_IN_USE_BYTE, .l_len = 1};
    if (fd < 0 || fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK)
        return false;
    unlinkat(directory, use_name_of(name).text, 0);
    return unlinkat(directory, name, 0) == 0;
}

static bool spend(uint64_t bytes)
{
    uint64_t left = allowance;
    while (left >= bytes)
        if (atomic_compare_exchange_weak(&allowance, &left, left - bytes))
            return true;
    return false;
}

bool wfs_cache_reserve(uint64_t limit, uint64_t bytes)
{
    if (spend(bytes))
        return true;
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    if (spend(bytes))
        return true;
    WFS_AUTO(survey) all = {0};
    if (lock.fd < 0 || !take_survey(lock.fd, limit, &all) || bytes > all.limit)
        return false;
    if (all.count)
        qsort(all.files, all.count, sizeof(*all.files), by_last_use);
    uint64_t portion = wfs_max(bytes, wfs_min(LARGEST_PORTION, all.limit / 16));
    for (size_t i = 0; i < all.count && all.bytes + portion > all.limit; i++)
        if (drop_unless_in_use(lock.fd, all.files[i].name))
            all.bytes -= all.files[i].bytes;
    if (all.bytes + bytes > all.limit)
        return false;
    allowance = wfs_min(portion, all.limit - all.bytes) - bytes;
    return true;
}

static char *document_name(const char *key)
{
    return wfs_format("%s.document", wfs_digest_of(key, strlen(key)).text);
}

/* A document follows its own digest, which tells one that a crash has cut or left unwritten. */
void wfs_cache_put_document(uint64_t limit, const char *key, const char *text)
{
    WFS_AUTOFREE char *name = document_name(key);
    WFS_AUTOFREE char *content = wfs_format("%s%s", wfs_digest_of(text, strlen(text)).text, text);
    if (!limit || !name || !content)
        return;
    bool has_room = wfs_cache_reserve(limit, strlen(content));
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    unlinkat(lock.fd, name, 0);
    if (!has_room)
        return;
    WFS_AUTOCLOSE int fd = openat(lock.fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0 && write(fd, content, strlen(content)) != (ssize_t)strlen(content))
        unlinkat(lock.fd, name, 0);
}

char *wfs_cache_get_document(uint64_t limit, const char *key)
{
    WFS_AUTOFREE char *name = document_name(key);
    if (!limit || !name)
        return NULL;
    WFS_AUTO(wfs_cache_lock) lock = wfs_cache_lock_take();
    WFS_AUTOCLOSE int fd = openat(lock.fd, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        return NULL;
    size_t size = (size_t)status.st_size;
    if (size < DIGITS || size > MAX_DOCUMENT_BYTES)
        return NULL;
    WFS_AUTOFREE char *content = calloc(size + 1, 1);
    if (!content || read(fd, content, size) != (ssize_t)size ||
        memcmp(content, wfs_digest_of(content + DIGITS, size - DIGITS).text, DIGITS) != 0)
        return NULL;
    futimens(fd, NULL);
    return strdup(content + DIGITS);
}
