#include "lib/open_files.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "os/threads.h"

/* The descriptors come out of the program's `ulimit -n`. Past the first number, the least recently
 * used files are closed though they are mapped. Only locked ones can add up to the second. */
#define MAX_MAPPED 16
#define MAX_OPEN 64
/* Seconds between two looks at what is still mapped. */
#define SWEEP_PERIOD 0.1

#define DELETED " (deleted)"

typedef struct open_file {
    struct open_file *next;
    wfs_source *source;
    /* The mapping that it last served, and a hash of that one's path. */
    uint64_t start;
    uint64_t end;
    uint64_t path;
    bool is_outdated; /* the file has changed, or is wanted by another path */
    bool is_examined; /* a sweep is asking whether it is locked */
} open_file;

static struct {
    pthread_once_t watches_forks;
    pthread_mutex_t lock; /* guards what follows, and is not held while a file system is asked */
    pthread_cond_t examined;
    open_file *list; /* the most recently used first */
    size_t count;
    bool has_sweeper;
    open_file *inherited; /* from before a fork, and of no use */
} files = {PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static bool read_link(const char *link, char target[PATH_MAX])
{
    ssize_t length = readlink(link, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

/* On FUSE a new version may have the old one's stamp, but finding it takes the old one's name. */
static bool has_a_name(const open_file *file)
{
    char link[32];
    char path[PATH_MAX];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", wfs_source_descriptor(file->source));
    if (!read_link(link, path))
        return false;
    size_t length = strlen(path);
    return length < strlen(DELETED) || strcmp(path + length - strlen(DELETED), DELETED) != 0;
}

static bool is_mapped(const open_file *file)
{
    char link[64];
    char path[PATH_MAX];
    snprintf(link, sizeof(link), "/proc/self/map_files/%jx-%jx", (uintmax_t)file->start,
             (uintmax_t)file->end);
    return read_link(link, path) && wfs_hash_string(0, path) == file->path;
}

/* This kind of question is answered with the process's own locks too. But only one lock is named,
 * so another's may hide ours. */
static bool is_locked(const open_file *file)
{
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(wfs_source_descriptor(file->source), F_OFD_GETLK, &lock) == 0 &&
           lock.l_type != F_UNLCK;
}

/* Under the lock. */
static open_file *unlist(open_file **link)
{
    open_file *file = *link;
    *link = file->next;
    return file;
}

static void push(open_file **list, open_file *file)
{
    file->next = *list;
    *list = file;
}

/* Under the lock. A copy that still uses a file would be the one to close it. */
static bool is_wanted(const open_file *file, size_t place)
{
    bool may_serve = place < MAX_MAPPED && !file->is_outdated;
    return wfs_source_is_shared(file->source) || (may_serve && is_mapped(file) && has_a_name(file));
}

/* Marks the unwanted files, which only the caller may then free, and returns how many there are. */
static size_t examine_unwanted(open_file *unwanted[MAX_OPEN])
{
    WFS_LOCK(&files.lock);
    size_t count = 0;
    size_t place = 0;
    for (open_file *file = files.list; file && count < MAX_OPEN; file = file->next, place++) {
        if (file->is_examined || is_wanted(file, place))
            continue;
        file->is_examined = true;
        unwanted[count++] = file;
    }
    return count;
}

/* Returns whether FILE has left the list. A copy may have used it since it was found unwanted. */
static bool end_examination(open_file *file, bool locked)
{
    WFS_LOCK(&files.lock);
    file->is_examined = false;
    pthread_cond_broadcast(&files.examined);
    open_file **link = &files.list;
    size_t place = 0;
    for (; *link != file; place++)
        link = &(*link)->next;
    if (locked || is_wanted(file, place))
        return false;
    unlist(link);
    files.count--;
    return true;
}

/* A file stays on the list while its locks are asked for, or a copy would open it again. */
static void sweep(void)
{
    open_file *unwanted[MAX_OPEN];
    size_t count = examine_unwanted(unwanted);
    for (size_t i = 0; i < count; i++) {
        if (!end_examination(unwanted[i], is_locked(unwanted[i])))
            continue;
        wfs_source_unref(unwanted[i]->source);
        free(unwanted[i]);
    }
}

static bool sweeper_has_work(void)
{
    WFS_LOCK(&files.lock);
    files.has_sweeper = files.count > 0;
    return files.has_sweeper;
}

static void *keep_sweeping(void *nothing)
{
    do {
        wfs_sleep(SWEEP_PERIOD);
        sweep();
    } while (sweeper_has_work());
    return NULL;
}

static void before_fork(void)
{
    pthread_mutex_lock(&files.lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&files.lock);
}

/* A child has no locks yet, and no sweeper. Freeing a source takes a mutex that a thread of the
 * parent may have had, so the files are only closed. */
static void after_fork_in_child(void)
{
    while (files.list) {
        open_file *file = unlist(&files.list);
        if (!wfs_source_is_shared(file->source))
            wfs_source_release(file->source);
        push(&files.inherited, file);
    }
    files.count = 0;
    files.has_sweeper = false;
    pthread_cond_init(&files.examined, NULL);
    pthread_mutex_unlock(&files.lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Under the lock. FILE is not on the list. */
static wfs_source *use(open_file *file, const wfs_mapping *mapping)
{
    file->start = mapping->start;
    file->end = mapping->end;
    file->path = wfs_hash_string(0, mapping->path);
    push(&files.list, file);
    if (!files.has_sweeper)
        files.has_sweeper = wfs_thread_start(NULL, keep_sweeping, NULL, NULL) == 0;
    return wfs_source_ref(file->source);
}

static bool is_of(const open_file *file, const wfs_stamp *stamp)
{
    const wfs_stamp *ours = wfs_source_stamp(file->source);
    return ours->device == stamp->device && ours->inode == stamp->inode;
}

static wfs_source *find(const char *path, const wfs_stamp *stamp, const wfs_mapping *mapping)
{
    WFS_LOCK(&files.lock);
    for (open_file **link = &files.list, *file; (file = *link); link = &file->next) {
        if (!is_of(file, stamp))
            continue;
        file->is_outdated = !wfs_stamp_equal(wfs_source_stamp(file->source), stamp) ||
                            strcmp(wfs_source_path(file->source), path) != 0 || !has_a_name(file);
        if (!file->is_outdated)
            return use(unlist(link), mapping);
    }
    return NULL;
}

/* Under the lock. */
static const open_file *find_outdated(const wfs_stamp *stamp)
{
    const open_file *file = files.list;
    while (file &&
           !(is_of(file, stamp) && file->is_outdated && !wfs_source_is_shared(file->source)))
        file = file->next;
    return file;
}

/* A file that is written under a lock, as a database is, must not cost a descriptor each time. */
static int make_room(const wfs_stamp *stamp, wfs_error *error)
{
    sweep();
    WFS_LOCK(&files.lock);
    const open_file *outdated;
    while ((outdated = find_outdated(stamp)) && outdated->is_examined)
        pthread_cond_wait(&files.examined, &files.lock);
    if (outdated)
        return wfs_fail(error, ENOTSUP, "the file changed while it was locked");
    if (files.count >= MAX_OPEN)
        return wfs_fail(error, ENOTSUP, "too many mapped files are locked");
    return 0;
}

/* Whatever it opens is kept, since even a file that turns out to be of no use may be locked. */
static wfs_source *open_source(const char *path, wfs_error *error)
{
    /* O_NONBLOCK, in case a FIFO has taken the file's place. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd < 0)
        return wfs_fail_null(error, ENOTSUP, "the mapped file cannot be opened again: %m");
    struct stat status;
    wfs_stamp stamp = fstat(fd, &status) == 0 ? wfs_stamp_of(&status) : (wfs_stamp){0};
    wfs_source *source = wfs_source_adopt(path, &stamp, fd);
    return source ? source : wfs_fail_memory_null(error);
}

wfs_source *wfs_open_files_get(const char *path, const wfs_stamp *stamp, const wfs_mapping *mapping,
                               wfs_error *error)
{
    pthread_once(&files.watches_forks, watch_forks);
    wfs_source *known = find(path, stamp, mapping);
    if (known)
        return known;
    if (make_room(stamp, error) < 0)
        return NULL;
    WFS_AUTOFREE open_file *file = calloc(1, sizeof(*file));
    if (!file)
        return wfs_fail_memory_null(error);
    file->source = open_source(path, error);
    if (!file->source)
        return NULL;
    WFS_LOCK(&files.lock);
    files.count++;
    return use(WFS_STEAL(file), mapping);
}
