#include "ctl/write/outputs.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "base/path.h"
#include "base/size.h"
#include "base/text.h"

/* Stays in the L2 cache between the read and the write. */
#define WINDOW (512 * WFS_KIB)
#define HIDDEN_PREFIX ".weightfs-"

static const int endings[] = {SIGHUP, SIGINT, SIGTERM};
/* For their handler. It changes only while they are blocked. */
static wfs_outputs *current;

static void restore_mask(const sigset_t *mask)
{
    sigprocmask(SIG_SETMASK, mask, NULL);
}

static sigset_t block_endings(void)
{
    sigset_t blocked;
    sigset_t before;
    sigemptyset(&blocked);
    for (size_t i = 0; i < WFS_COUNT(endings); i++)
        sigaddset(&blocked, endings[i]);
    sigprocmask(SIG_BLOCK, &blocked, &before);
    return before;
}

#define UNINTERRUPTED                                                                              \
    __attribute__((cleanup(restore_mask), unused)) sigset_t mask_ = block_endings()

static void remove_hidden(const wfs_outputs *outputs)
{
    for (size_t i = 0; outputs && i < outputs->count; i++)
        if (outputs->files[i].hidden)
            unlink(outputs->files[i].hidden);
}

static void end(int number)
{
    remove_hidden(current);
    raise(number);
}

static void prepare(wfs_outputs *outputs)
{
    struct rlimit files;
    struct sigaction before;
    current = outputs;
    outputs->umask = umask(0);
    umask(outputs->umask);
    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < WFS_COUNT(endings); i++)
        if (sigaction(endings[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(endings[i],
                      &(struct sigaction){.sa_handler = end, .sa_flags = (int)SA_RESETHAND}, NULL);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

void wfs_outputs_clear(wfs_outputs *outputs)
{
    UNINTERRUPTED;
    remove_hidden(outputs);
    for (size_t i = 0; i < outputs->count; i++) {
        wfs_cleanup_close(&outputs->files[i].fd);
        free(outputs->files[i].path);
        free(outputs->files[i].hidden);
        free(outputs->files[i].old);
    }
    for (size_t i = 0; i < outputs->directory_count; i++)
        free(outputs->directories[i].path);
    for (size_t i = 0; i < outputs->stale_count; i++)
        free(outputs->stale[i]);
    free(outputs->stale);
    free(outputs->directories);
    free(outputs->files);
    current = NULL;
}

static int fail_exists(const char *path, wfs_error *error)
{
    return wfs_fail(error, EEXIST, "%s: it exists; choose another name, or give --force", path);
}

static int fail_at(const char *path, wfs_error *error)
{
    return wfs_fail(error, errno, "%s: %m", path);
}

/* Where the file PATH waits for its name. The caller frees it. */
static char *waiting_place(const wfs_outputs *outputs, const char *path)
{
    if (outputs->staging)
        return strdup(outputs->staging);
    return wfs_path_parent(path);
}

/* The caller frees it. DIRECTORY is NULL if memory ran out. The time is there since a container's
 * process has the same number as the one that was killed before it. */
static char *hidden_name(const char *directory, size_t number, const char *extension)
{
    if (!directory)
        return NULL;
    return wfs_format("%s/" HIDDEN_PREFIX "%jd-%jd-%zu.%s", directory, (intmax_t)time(NULL),
                      (intmax_t)getpid(), number, extension);
}

bool wfs_output_is_hidden(const char *name)
{
    return strncmp(name, HIDDEN_PREFIX, strlen(HIDDEN_PREFIX)) == 0;
}

int wfs_outputs_check(const wfs_outputs *outputs, const char *path, wfs_error *error)
{
    struct stat status;
    return !outputs->may_replace && lstat(path, &status) == 0 ? fail_exists(path, error) : 0;
}

int wfs_outputs_add_file(wfs_outputs *outputs, const char *path, uint64_t size, mode_t mode,
                         wfs_error *error)
{
    UNINTERRUPTED;
    if (!outputs->count)
        prepare(outputs);
    WFS_AUTOFREE char *directory = waiting_place(outputs, path);
    WFS_AUTOFREE char *hidden = hidden_name(directory, outputs->count, "tmp");
    if (!hidden || !WFS_APPEND(outputs->files, outputs->count, (wfs_output){.fd = -1}))
        return wfs_fail_memory(error);
    wfs_output *output = &outputs->files[outputs->count - 1];
    if (!(output->path = strdup(path)))
        return wfs_fail_memory(error);
    mode &= ACCESSPERMS;
    output->fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (output->fd < 0 && errno == EOPNOTSUPP) {
        /* Others may be let into the staging directory who are kept out of the file's own. */
        if (outputs->staging) {
            output->later_mode = mode & ~outputs->umask;
            mode &= S_IRWXU;
        }
        output->fd = open(hidden, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
        if (output->fd >= 0)
            output->hidden = WFS_STEAL(hidden);
    }
    if (output->fd < 0 ||
        (size && fallocate(output->fd, 0, 0, (off_t)size) < 0 && errno != EOPNOTSUPP))
        return fail_at(path, error);
    return 0;
}

int wfs_outputs_add_link(wfs_outputs *outputs, const char *path, size_t number, bool *is_added,
                         wfs_error *error)
{
    UNINTERRUPTED;
    const wfs_output first = outputs->files[number];
    WFS_AUTOFREE char *directory = waiting_place(outputs, path);
    WFS_AUTOFREE char *hidden = hidden_name(directory, outputs->count, "tmp");
    WFS_AUTOFREE char *copy = strdup(path);
    if (!hidden || !copy || !WFS_APPEND(outputs->files, outputs->count, (wfs_output){.fd = -1}))
        return wfs_fail_memory(error);
    /* A file without a name gets all its links at the commit. */
    *is_added = !first.hidden || link(first.hidden, hidden) == 0;
    if (!*is_added) {
        outputs->count--;
        return 0;
    }
    wfs_output *output = &outputs->files[outputs->count - 1];
    output->path = WFS_STEAL(copy);
    if (first.hidden)
        output->hidden = WFS_STEAL(hidden);
    output->fd = fcntl(first.fd, F_DUPFD_CLOEXEC, 0);
    return output->fd < 0 ? fail_at(path, error) : 0;
}

wfs_source *wfs_output_source(const wfs_output *output, wfs_error *error)
{
    struct stat status;
    int fd = -1;
    if (fstat(output->fd, &status) < 0 || (fd = fcntl(output->fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return wfs_fail_null(error, errno, "%s: %m", output->path);
    wfs_stamp stamp = wfs_stamp_of(&status);
    wfs_source *source = wfs_source_adopt(output->path, &stamp, fd);
    return source ? source : wfs_fail_memory_null(error);
}

int wfs_output_write(const wfs_output *output, uint64_t offset, const void *bytes, size_t length,
                     wfs_error *error)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = TEMP_FAILURE_RETRY(
            pwrite(output->fd, (const char *)bytes + done, length - done, (off_t)(offset + done)));
        if (n < 0)
            return fail_at(output->path, error);
        done += (size_t)n;
    }
    return 0;
}

typedef struct filling {
    const wfs_output *output;
    const wfs_layout *layout;
} filling;

static int write_window(void *context, uint64_t number, void *scratch, uint64_t *done,
                        wfs_error *error)
{
    const filling *f = context;
    *done = wfs_min(WINDOW, f->layout->length - number * WINDOW);
    WFS_TRY(wfs_read_ranges(f->layout, number * WINDOW, scratch, *done, NULL, error));
    return wfs_output_write(f->output, number * WINDOW, scratch, *done, error);
}

int wfs_output_fill(const wfs_output *output, const wfs_layout *layout, wfs_jobs *jobs,
                    wfs_error *error)
{
    filling f = {output, layout};
    jobs->run = write_window;
    jobs->context = &f;
    jobs->scratch_size = WINDOW;
    int result = wfs_jobs_run(jobs, wfs_divide_up(layout->length, WINDOW), error);
    jobs->context = NULL;
    return result;
}

int wfs_outputs_add_directory(wfs_outputs *outputs, char *path, mode_t mode, wfs_error *error)
{
    if (path && WFS_APPEND(outputs->directories, outputs->directory_count,
                           (struct wfs_new_directory){path, (mode & 0777) | S_IRWXU}))
        return 0;
    free(path);
    return wfs_fail_memory(error);
}

int wfs_outputs_supersede(wfs_outputs *outputs, const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *copy = strdup(path);
    if (!copy || !WFS_APPEND(outputs->stale, outputs->stale_count, copy))
        return wfs_fail_memory(error);
    copy = NULL; /* NOLINT(clang-analyzer-deadcode.DeadStores): its cleanup reads it */
    return 0;
}

void wfs_outputs_json(const wfs_outputs *outputs, wfs_json *json)
{
    wfs_json_array(json, "files");
    for (size_t i = 0; i < outputs->count; i++)
        wfs_json_string(json, NULL, outputs->files[i].path);
    wfs_json_end(json);
}

int wfs_outputs_sync(const wfs_outputs *outputs, wfs_error *error)
{
    for (size_t i = 0; i < outputs->count; i++)
        if (fsync(outputs->files[i].fd) < 0)
            return fail_at(outputs->files[i].path, error);
    return 0;
}

/* Puts on the disk the names in the directory of PATH. SYNCED is the directory for which that was
 * done last, or empty. It allocates nothing, since a failure after the last rename cannot be
 * undone. */
static int sync_name(const char *path, char synced[PATH_MAX], wfs_error *error)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof(copy), "%s", path);
    const char *directory = dirname(copy);
    if (strcmp(synced, directory) == 0)
        return 0;
    snprintf(synced, PATH_MAX, "%s", directory);
    WFS_AUTOCLOSE int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 && errno == EACCES) {
        sync(); /* A directory may be writable without being readable. */
        return 0;
    }
    /* A network file system that has no fsync for directories changes them synchronously. */
    if (fd < 0 || (fsync(fd) < 0 && errno != EINVAL))
        return fail_at(directory, error);
    return 0;
}

static int sync_names(const wfs_output *files, size_t count, wfs_error *error)
{
    char synced[PATH_MAX] = "";
    for (size_t i = 0; i < count; i++)
        WFS_TRY(sync_name(files[i].path, synced, error));
    return 0;
}

static int make_directories(wfs_outputs *outputs, wfs_error *error)
{
    char synced[PATH_MAX] = "";
    for (; outputs->directories_made < outputs->directory_count; outputs->directories_made++) {
        const struct wfs_new_directory *next = &outputs->directories[outputs->directories_made];
        if (mkdir(next->path, next->mode) < 0)
            return fail_at(next->path, error);
    }
    for (size_t i = 0; i < outputs->directory_count; i++)
        WFS_TRY(sync_name(outputs->directories[i].path, synced, error));
    return 0;
}

/* Whatever may fail for lack of room is done here, before any file is replaced. */
static int close_hidden(wfs_output *output, size_t number, wfs_error *error)
{
    if (!output->hidden) {
        WFS_AUTOFREE char *directory = wfs_path_parent(output->path);
        WFS_AUTOFREE char *hidden = hidden_name(directory, number, "tmp");
        WFS_AUTOFREE char *link = wfs_format("/proc/self/fd/%d", output->fd);
        if (!link || !hidden)
            return wfs_fail_memory(error);
        if (linkat(AT_FDCWD, link, AT_FDCWD, hidden, AT_SYMLINK_FOLLOW) < 0)
            return fail_at(output->path, error);
        output->hidden = WFS_STEAL(hidden);
        /* Without a journal, the count of links does not reach the disk with the name. */
        if (fsync(output->fd) < 0)
            return fail_at(output->path, error);
    }
    return close(wfs_steal_fd(&output->fd)) == 0 ? 0 : fail_at(output->path, error);
}

/* Like rename, but fails with EEXIST if TO exists. */
static int rename_to_new(const char *from, const char *to)
{
    int result = renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
    /* NFS has no such flag, but a link never replaces either. */
    if (result < 0 && errno == EINVAL && (result = link(from, to)) == 0)
        unlink(from);
    return result;
}

static bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

/* Old and new shards under one set of names would load as a model that never was. So unless one
 * rename, the last, replaces all that is to be replaced, the old files leave first. */
static int set_old_aside(wfs_outputs *outputs, wfs_error *error)
{
    bool would_mix = false;
    for (size_t i = 0; outputs->may_replace && i + 1 < outputs->count; i++)
        would_mix |= exists(outputs->files[i].path);
    if (!would_mix)
        return 0;
    for (size_t i = outputs->count; i-- > 0;) {
        wfs_output *output = &outputs->files[i];
        WFS_AUTOFREE char *directory = wfs_path_parent(output->path);
        WFS_AUTOFREE char *old = hidden_name(directory, i, "old");
        if (!old)
            return wfs_fail_memory(error);
        if (rename_to_new(output->path, old) == 0)
            output->old = WFS_STEAL(old);
        else if (errno != ENOENT)
            return fail_at(output->path, error);
    }
    return sync_names(outputs->files, outputs->count, error);
}

static int publish(wfs_output *output, bool may_replace, wfs_error *error)
{
    int result;
    if (may_replace)
        result = rename(output->hidden, output->path);
    else
        result = rename_to_new(output->hidden, output->path);
    if (result < 0 && errno == EEXIST)
        return fail_exists(output->path, error);
    if (result < 0)
        return fail_at(output->path, error);
    free(WFS_STEAL(output->hidden));
    output->is_published = true;
    return 0;
}

static int publish_all(wfs_outputs *outputs, wfs_error *error)
{
    WFS_TRY(make_directories(outputs, error));
    for (size_t i = 0; i < outputs->count; i++)
        WFS_TRY(close_hidden(&outputs->files[i], i, error));
    WFS_TRY(set_old_aside(outputs, error));
    for (size_t i = 0; i < outputs->count; i++) {
        if (i + 1 == outputs->count)
            WFS_TRY(sync_names(outputs->files, i, error));
        WFS_TRY(publish(&outputs->files[i], outputs->may_replace, error));
    }
    /* Not every file system has modes. */
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->files[i].later_mode)
            chmod(outputs->files[i].path, outputs->files[i].later_mode);
    return 0;
}

static void roll_back(wfs_outputs *outputs)
{
    remove_hidden(outputs);
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->files[i].is_published)
            unlink(outputs->files[i].path);
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->files[i].old)
            rename(outputs->files[i].old, outputs->files[i].path);
    while (outputs->directories_made)
        rmdir(outputs->directories[--outputs->directories_made].path);
}

static int remove_superseded(const wfs_outputs *outputs, wfs_error *error)
{
    char synced[PATH_MAX] = "";
    for (size_t i = 0; i < outputs->stale_count; i++)
        if (unlink(outputs->stale[i]) < 0 && errno != ENOENT)
            return wfs_fail(error, errno, "%s: the new files are whole, but this old one stays: %m",
                            outputs->stale[i]);
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->files[i].old && unlink(outputs->files[i].old) < 0)
            return fail_at(outputs->files[i].old, error);
    for (size_t i = 0; i < outputs->stale_count; i++)
        WFS_TRY(sync_name(outputs->stale[i], synced, error));
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->files[i].old)
            WFS_TRY(sync_name(outputs->files[i].old, synced, error));
    return 0;
}

int wfs_outputs_commit(wfs_outputs *outputs, wfs_error *error)
{
    WFS_TRY(wfs_outputs_sync(outputs, error));
    UNINTERRUPTED;
    int result = publish_all(outputs, error);
    /* What the last rename replaced cannot be brought back, so its successors must stay. */
    bool is_final = result == 0 && outputs->may_replace;
    if (result == 0 && outputs->count)
        result = sync_names(&outputs->files[outputs->count - 1], 1, error);
    if (result == 0)
        return remove_superseded(outputs, error);
    if (!is_final)
        roll_back(outputs);
    return result;
}
