#include "os/daemonize.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "os/socket.h"

/* closefrom needs glibc 2.34. */
void wfs_close_all_but(int a, int b)
{
    DIR *open_files = opendir("/proc/self/fd");
    for (const struct dirent *entry; open_files && (entry = readdir(open_files));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != a && fd != b && fd != dirfd(open_files))
            close(fd);
    }
    if (open_files)
        closedir(open_files);
}

/* Whoever is at the other end of a pipe sees it close when the program closes it. */
static void leave_the_program(bool keeps_stderr, int a, int b)
{
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    setsid();
    wfs_close_all_but(a, b);
    int nothing = open("/dev/null", O_RDWR);
    int last = keeps_stderr ? STDOUT_FILENO : STDERR_FILENO;
    for (int fd = STDIN_FILENO; fd <= last; fd++)
        if (fd != a && fd != b && dup2(nothing, fd) < 0)
            close(fd);
    if (nothing > STDERR_FILENO)
        close(nothing);
}

/* The first process of a container adopts every orphan, so the one between stays. It may not end
 * either: after an exec, the kernel sends SIGCHLD for any kind of child. */
static void stay_for_good(void)
{
    wfs_close_all_but(-1, -1);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    wait(NULL);
    for (;;)
        pause();
}

/* Through a child that ends at once, and whose orphan must not come back to us. That child has no
 * exit signal, so none is left pending, and a plain wait does not see it. */
void wfs_detach(void (*work)(void *), void *context, bool keeps_stderr, int a, int b)
{
    bool is_init = getpid() == 1;
    int adopts = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &adopts);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    pid_t child = (pid_t)syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
    if (child < 0 && errno == EINVAL) /* QEMU's user mode has no such children */
        child = fork();
    if (child == 0) {
        leave_the_program(keeps_stderr, a, b);
        if (fork() == 0)
            work(context);
        else if (is_init)
            stay_for_good();
        _exit(0);
    }
    if (child > 0 && !is_init)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, __WALL));
    prctl(PR_SET_CHILD_SUBREAPER, adopts);
}

int wfs_spawn(const char *program, char *const arguments[], int fd, int as_fd, bool detached,
              pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t signals;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, detached ? POSIX_SPAWN_SETSIGMASK |
                                                         POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID
                                                   : POSIX_SPAWN_SETSIGMASK);
    int result = posix_spawn_file_actions_adddup2(&actions, fd, as_fd);
    if (result == 0)
        result = posix_spawnp(pid, program, &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return result;
}

int wfs_background_fork(int keep, int *ready, int *status, wfs_error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return wfs_fail(error, errno, "cannot go into the background: %m");
    pid_t child = fork();
    if (child == 0) {
        /* A pipe of the caller's that stayed open here would keep it waiting for its end. */
        wfs_close_all_but(keep, ends[1]);
        *ready = ends[1];
        return 0;
    }
    WFS_AUTOCLOSE int ours = ends[0];
    close(ends[1]);
    if (child < 0)
        return wfs_fail(error, errno, "cannot go into the background: %m");
    char byte;
    int ending = 0;
    *status = 0;
    if (wfs_packet_receive(ours, &byte, 1, NULL) < 0) {
        TEMP_FAILURE_RETRY(waitpid(child, &ending, 0));
        *status = WIFEXITED(ending) && WEXITSTATUS(ending) ? WEXITSTATUS(ending) : 1;
    }
    return 1;
}

void wfs_background_ready(int ready)
{
    WFS_AUTOCLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    WFS_AUTOCLOSE int log = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct stat status;
    setsid();
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    if (fstat(STDERR_FILENO, &status) < 0 || !S_ISREG(status.st_mode))
        dup2(wfs_socket_connect(log, "/dev/log") == 0 ? log : nothing, STDERR_FILENO);
    wfs_packet_send(ready, "", 1, -1);
    close(ready);
}
