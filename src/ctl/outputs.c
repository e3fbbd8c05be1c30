#include "ctl/outputs.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "base/size.h"
#include "base/text.h"

/* Stays in the L2 cache between the read and the write. */
#define WINDOW (512 * WFS_KIB)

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
    }
    for (size_t i = 0; i < outputs->directory_count; i++)
        free(outputs->directories[i].path);
    free(outputs->directories);
    free(outputs->files);
    current = NULL;
}

static int fail_exists(const char *path, wfs_error *error)
{
    return wfs_fail(error, EEXIST, "%s: it exists; choose another name, or give --force", path);
}

/* NAME in the directory where PATH waits. The caller frees it. */
static char *staged(const wfs_outputs *outputs, const char *path, const char *name)
{
    WFS_AUTOFREE char *copy = strdup(path);
    return copy ? wfs_format("%s/%s", outputs->staging ? outputs->staging : dirname(copy), name)
                : NULL;
}

static char *hidden_name(const wfs_outputs *outputs, const char *path, size_t number)
{
    char name[NAME_MAX + 1];
    snprintf(name, sizeof(name), ".weightfs-%jd-%zu.tmp", (intmax_t)getpid(), number);
    return staged(outputs, path, name);
}

int wfs_outputs_check(const wfs_outputs *outputs, const char *path, wfs_error *error)
{
    struct stat status;
    return !outputs->may_replace && lstat(path, &status) == 0 ? fail_exists(path, error) : 0;
}

int wfs_outputs_add(wfs_outputs *outputs, const char *path, uint64_t size, wfs_error *error)
{
    UNINTERRUPTED;
    if (!outputs->count)
        prepare(outputs);
    WFS_AUTOFREE char *hidden = hidden_name(outputs, path, outputs->count);
    WFS_AUTOFREE char *directory = staged(outputs, path, ".");
    if (!hidden || !directory ||
        !WFS_APPEND(outputs->files, outputs->count, (wfs_output){.fd = -1}))
        return wfs_fail_memory(error);
    wfs_output *output = &outputs->files[outputs->count - 1];
    if (!(output->path = strdup(path)))
        return wfs_fail_memory(error);
    output->fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (output->fd < 0 && errno == EOPNOTSUPP &&
        (output->fd = open(hidden, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666)) >= 0)
        output->hidden = WFS_STEAL(hidden);
    if (output->fd < 0 ||
        (size && fallocate(output->fd, 0, 0, (off_t)size) < 0 && errno != EOPNOTSUPP))
        return wfs_fail(error, errno, "%s: %m", path);
    return 0;
}

int wfs_output_write(const wfs_output *output, uint64_t offset, const void *bytes, size_t length,
                     wfs_error *error)
{
    for (size_t done = 0; done < length;) {
        ssize_t n = TEMP_FAILURE_RETRY(
            pwrite(output->fd, (const char *)bytes + done, length - done, (off_t)(offset + done)));
        if (n < 0)
            return wfs_fail(error, errno, "%s: %m", output->path);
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

/* Whatever may fail for lack of room is done here, before any file is replaced. A network file
 * system tells of a full disk only at the close. */
static int close_hidden(wfs_outputs *outputs, size_t number, wfs_error *error)
{
    wfs_output *output = &outputs->files[number];
    WFS_AUTOFREE char *hidden = output->hidden ? NULL : hidden_name(outputs, output->path, number);
    WFS_AUTOFREE char *link = wfs_format("/proc/self/fd/%d", output->fd);
    if (!link || (!hidden && !output->hidden))
        return wfs_fail_memory(error);
    if (hidden && linkat(AT_FDCWD, link, AT_FDCWD, hidden, AT_SYMLINK_FOLLOW) < 0)
        return wfs_fail(error, errno, "%s: %m", output->path);
    if (hidden)
        output->hidden = WFS_STEAL(hidden);
    return close(wfs_steal_fd(&output->fd)) == 0 ? 0
                                                 : wfs_fail(error, errno, "%s: %m", output->path);
}

static int publish(wfs_output *output, bool may_replace, wfs_error *error)
{
    int result = renameat2(AT_FDCWD, output->hidden, AT_FDCWD, output->path,
                           may_replace ? 0 : RENAME_NOREPLACE);
    /* NFS has no such flag, but a link never replaces either. */
    if (result < 0 && errno == EINVAL && (result = link(output->hidden, output->path)) == 0)
        unlink(output->hidden);
    if (result < 0)
        return errno == EEXIST ? fail_exists(output->path, error)
                               : wfs_fail(error, errno, "%s: %m", output->path);
    free(WFS_STEAL(output->hidden));
    output->is_published = true;
    return 0;
}

int wfs_outputs_commit(wfs_outputs *outputs, wfs_error *error)
{
    UNINTERRUPTED;
    int result = 0;
    for (size_t i = 0; i < outputs->count; i++)
        WFS_TRY(close_hidden(outputs, i, error));
    size_t made = 0;
    while (result == 0 && made < outputs->directory_count) {
        const struct wfs_new_directory *next = &outputs->directories[made];
        result =
            mkdir(next->path, next->mode) == 0 ? 0 : wfs_fail(error, errno, "%s: %m", next->path);
        made += result == 0;
    }
    for (size_t i = 0; result == 0 && i < outputs->count; i++)
        result = publish(&outputs->files[i], outputs->may_replace, error);
    for (size_t i = 0; result < 0 && !outputs->may_replace && i < outputs->count; i++)
        if (outputs->files[i].is_published)
            unlink(outputs->files[i].path);
    while (result < 0 && made)
        rmdir(outputs->directories[--made].path);
    return result;
}
