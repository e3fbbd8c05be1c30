#include "base/log.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/size.h"
#include "base/text.h"

#define PREFIX "weightfs: "
/* The file usually lies in memory, under /run. This is several hundred lines. */
#define MAX_FILE_SIZE (128 * WFS_KIB)
/* So many failures are logged at once, and then one a second. */
#define FAILURE_BURST 200

static struct {
    pthread_mutex_t lock; /* guards the rest */
    int file;
    int stream; /* stderr, or what that was before the file took its place */
    uint64_t left_out;
    double quiet_at; /* when the failures so far will have been paid for, at a second each */
} state = {PTHREAD_MUTEX_INITIALIZER, -1, STDERR_FILENO};

/* It is cut and written to, so it must not be someone's own file of that name. */
static bool is_our_log(int fd)
{
    struct stat status;
    char start[sizeof(PREFIX)] = "";
    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid())
        return false;
    ssize_t length = pread(fd, start, strlen(PREFIX), 0);
    return length == 0 || strcmp(start, PREFIX) == 0;
}

void wfs_log_open_file(const char *socket)
{
    WFS_AUTOFREE char *path = wfs_format("%s" WFS_LOG_SUFFIX, socket);
    int flags = O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    WFS_AUTOCLOSE int fd = path ? open(path, flags, 0600) : -1;
    WFS_LOCK(&state.lock);
    if (fd >= 0 && is_our_log(fd))
        state.file = wfs_steal_fd(&fd);
}

bool wfs_log_exists(const char *path)
{
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    return fd >= 0 && is_our_log(fd);
}

void wfs_log_capture_stderr(void)
{
    WFS_LOCK(&state.lock);
    if (state.file < 0)
        return;
    state.stream = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    dup2(state.file, STDERR_FILENO);
}

/* Keeps the newer half, in place, since the workers have the same file open. */
static void shorten_file(void)
{
    static char half[MAX_FILE_SIZE / 2];
    struct stat status;
    if (fstat(state.file, &status) < 0 || (uint64_t)status.st_size < MAX_FILE_SIZE)
        return;
    ssize_t length = pread(state.file, half, sizeof(half), status.st_size - (off_t)sizeof(half));
    if (length < 0 || ftruncate(state.file, 0) < 0)
        return;
    const char *end = memmem(half, (size_t)length, "\n" PREFIX, strlen("\n" PREFIX));
    if (end)
        dprintf(state.file, "%.*s", (int)(half + length - end - 1), end + 1);
}

/* A journal notes the time itself, and a file does not. A pipe that is ready has room for a page.
 */
static bool write_line(int fd, const char *message)
{
    struct pollfd room = {fd, POLLOUT};
    struct stat status;
    if (poll(&room, 1, 0) <= 0 || fstat(fd, &status) < 0)
        return false;
    char when[32] = "";
    struct tm now;
    if (S_ISREG(status.st_mode))
        strftime(when, sizeof(when), "%FT%TZ ", gmtime_r(&(time_t){time(NULL)}, &now));
    char line[sizeof(PREFIX) + sizeof(when) + WFS_MESSAGE_SIZE];
    int length = snprintf(line, sizeof(line), PREFIX "%s%s\n", when, message);
    return write(fd, line, (size_t)length) == length;
}

static bool deliver(const char *message)
{
    bool is_written = write_line(state.stream, message);
    if (state.file < 0)
        return is_written;
    shorten_file();
    return write_line(state.file, message);
}

static bool is_flood(void)
{
    double now = wfs_now();
    if (state.quiet_at >= now + FAILURE_BURST)
        return true;
    state.quiet_at = (state.quiet_at > now ? state.quiet_at : now) + 1;
    return false;
}

static void add_line(bool is_failure, const char *format, va_list arguments)
{
    WFS_AUTOFREE char *raw = NULL;
    if (vasprintf(&raw, format, arguments) < 0)
        raw = NULL;
    WFS_LOCK(&state.lock);
    if (!raw || (is_failure && is_flood())) {
        state.left_out++;
        return;
    }
    wfs_error line;
    if (state.left_out) {
        wfs_error_set(&line, 0, "lines that were left out of this log: %ju",
                      (uintmax_t)state.left_out);
        if (deliver(line.message))
            state.left_out = 0;
    }
    wfs_error_set(&line, 0, "%s", raw);
    state.left_out += !deliver(line.message);
}

void wfs_log_event(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_line(false, format, arguments);
    va_end(arguments);
}

void wfs_log_failure(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_line(true, format, arguments);
    va_end(arguments);
}
