#include "service/client/start.h"

#include <fcntl.h>
#include <string.h>
#include <sys/wait.h>

#include "os/beside.h"
#include "os/daemonize.h"
#include "service/protocol/protocol.h"

#define PROGRAM "weightfs"

static bool is_program(const char *path)
{
    struct stat status;
    return path && stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

/* The child binds the socket itself. If we did, a process that another of our threads forks
 * meanwhile would keep it listening, with nobody to answer, after the service has ended. */
static int spawn(const char *program, const char *address, int log, pid_t *pid)
{
    char *const arguments[] = {PROGRAM, WFS_ON_DEMAND_ARGUMENT, (char *)address, NULL};
    return wfs_spawn(program, arguments, log, STDERR_FILENO, true, pid);
}

int wfs_start_service(const char *address, wfs_error *error)
{
    WFS_AUTOFREE char *beside = wfs_beside_us(PROGRAM);
    const char *program = WFS_BINDIR "/" PROGRAM;
    if (is_program(beside))
        program = beside;
    else if (!is_program(program))
        program = PROGRAM;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return wfs_fail(error, errno, "%s: cannot start a service there: %m", address);
    WFS_AUTOCLOSE int said = ends[0];
    WFS_AUTOCLOSE int log = ends[1];
    pid_t pid;
    int result = spawn(program, address, log, &pid);
    if (result)
        return wfs_fail(error, result, "%s: cannot run it to start the service: %s", program,
                        strerror(result));
    /* Where the caller reaps every child itself, only the words are left to judge by. */
    int status = 0;
    bool is_known = TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid;
    char cause[WFS_MESSAGE_SIZE] = "";
    bool has_spoken = read(said, cause, sizeof(cause) - 1) > 0;
    if (is_known ? status == 0 : !has_spoken)
        return 0;
    cause[strcspn(cause, "\n")] = '\0';
    return wfs_fail(error, EIO, "%s cannot start the service: %s", program,
                    has_spoken ? cause : "it ended without a word");
}
