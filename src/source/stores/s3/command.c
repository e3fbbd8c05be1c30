#include "source/stores/s3/command.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "source/interrupt.h"

#define MAX_OUTPUT (64 << 10)

/* Returns 0 or an errno. A fetching thread blocks every signal, which the command must not inherit.
 */
static int spawn(const char *command, int output, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    char *arguments[] = {"sh", "-c", (char *)command, NULL};
    int result = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (result == 0)
        result = posix_spawn(child, "/bin/sh", &actions, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return result;
}

static int collect(int fd, double timeout, const char *name, wfs_text *output, wfs_error *error)
{
    double deadline = wfs_now() + timeout;
    while (output->length <= MAX_OUTPUT) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, name);
        if (wfs_now() > deadline)
            return wfs_fail(error, ETIMEDOUT, "%s: credential_process gave no answer in %.0f s",
                            name, timeout);
        struct pollfd waiting = {.fd = fd, .events = POLLIN};
        if (poll(&waiting, 1, (int)(WFS_INTERRUPT_PERIOD * 1000)) <= 0)
            continue;
        char buffer[4096];
        ssize_t length = TEMP_FAILURE_RETRY(read(fd, buffer, sizeof(buffer)));
        if (length <= 0)
            return output->failed ? wfs_fail_memory(error) : 0;
        wfs_text_add(output, buffer, (size_t)length);
    }
    return wfs_fail(error, EMSGSIZE, "%s: credential_process printed more than the limit of %s",
                    name, WFS_SIZE(MAX_OUTPUT));
}

int wfs_run_credential_process(const char *command, double timeout, const char *name,
                               wfs_text *output, wfs_error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return wfs_fail(error, errno, "%s: cannot run credential_process: %m", name);
    WFS_AUTOCLOSE int reader = ends[0];
    pid_t child = 0;
    int failure = spawn(command, ends[1], &child);
    close(ends[1]);
    if (failure)
        return wfs_fail(error, failure, "%s: cannot run credential_process: %s", name,
                        strerror(failure));
    int result = collect(reader, timeout, name, output, error);
    if (result < 0)
        kill(child, SIGKILL);
    /* A program that ignores SIGCHLD leaves no status, and then the output decides. */
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    WFS_TRY(result);
    if (status != 0)
        return wfs_fail(error, EACCES, "%s: the profile's credential_process failed", name);
    return 0;
}
