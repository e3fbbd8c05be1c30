/* weightfsctl run: starts a program with the library preloaded that carries its weights. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/path.h"
#include "client/start.h"
#include "ctl/command.h"
#include "preload/tally.h"

#define PRELOAD "libweightfs-run.so"
/* A shell's statuses. */
#define CANNOT_RUN 126
#define NOT_FOUND 127
#define KILLED_BY 128

/* Adds ITEM to a list of paths in the environment, unless an outer run has. */
static int extend(const char *variable, const char *item, bool goes_first, wfs_error *error)
{
    const char *list = getenv(variable);
    WFS_AUTOFREE char *fenced = wfs_format(":%s:", list ? list : "");
    WFS_AUTOFREE char *wanted = wfs_format(":%s:", item);
    if (fenced && wanted && strstr(fenced, wanted))
        return 0;
    WFS_AUTOFREE char *longer =
        list && *list ? wfs_format("%s:%s", goes_first ? item : list, goes_first ? list : item)
                      : strdup(item);
    return longer && setenv(variable, longer, true) == 0 ? 0 : wfs_fail_memory(error);
}

static int prepare_environment(wfs_error *error)
{
    WFS_AUTOFREE char *beside = wfs_beside_us("run");
    WFS_AUTOFREE char *found = beside ? realpath(beside, NULL) : NULL;
    WFS_AUTOFREE char *own = found ? wfs_path_join(found, PRELOAD) : NULL;
    bool is_beside = own && access(own, R_OK) == 0;
    const char *directory = is_beside ? found : WFS_RUN_DIRECTORY;
    const char *library = is_beside ? own : WFS_RUN_DIRECTORY "/" PRELOAD;
    if (access(library, R_OK) < 0)
        return wfs_fail(error, errno, "%s: %m; install weightfs again", library);
    if (strpbrk(directory, ":;$"))
        return wfs_fail(error, EINVAL, "%s: nothing can be preloaded from a path with : ; or $",
                        directory);
    /* A space ends a path in LD_PRELOAD, but not here. */
    bool has_space = strchr(directory, ' ');
    if (has_space)
        WFS_TRY(extend("LD_LIBRARY_PATH", directory, false, error));
    WFS_TRY(extend("LD_PRELOAD", has_space ? PRELOAD : library, false, error));
    return extend("PYTHONPATH", directory, true, error);
}

static int become(char **command)
{
    execvp(*command, command);
    int code = errno;
    wfs_log("%s: %m", *command);
    return code == ENOENT ? NOT_FOUND : CANNOT_RUN;
}

/* Reached by a path, since a program may close the descriptors that its children would inherit. */
static wfs_tally *make_tally(wfs_error *error)
{
    int fd = memfd_create("weightfs-tally", MFD_CLOEXEC);
    wfs_tally *tally = fd < 0 || ftruncate(fd, sizeof(*tally)) < 0
                           ? MAP_FAILED
                           : mmap(NULL, sizeof(*tally), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (tally == MAP_FAILED || getrandom(&tally->token, sizeof(tally->token), 0) < 0)
        return wfs_fail_null(error, errno, "cannot make shared memory: %m");
    WFS_AUTOFREE char *value =
        wfs_format("%jx /proc/%d/fd/%d", (uintmax_t)tally->token, getpid(), fd);
    return value && setenv(WFS_TALLY_VARIABLE, value, true) == 0 ? tally
                                                                 : wfs_fail_memory_null(error);
}

static void say_count(const char *verb, const wfs_count *count, const char *reason, int most)
{
    wfs_log("%s %s in %ju %s%s%.*s", verb, WFS_SIZE(count->bytes), (uintmax_t)count->copies,
            count->copies == 1 ? "copy" : "copies", *reason ? ": " : "", most, reason);
}

static void report(const wfs_tally *tally)
{
    if (!tally->carried.copies && !tally->left->key) {
        wfs_log("carried nothing: no copy to a GPU was seen");
        return;
    }
    say_count("carried", &tally->carried, "", 0);
    for (const struct wfs_left *row = tally->left; row < tally->left + WFS_TALLY_REASONS; row++)
        if (row->count.copies)
            say_count("left to the driver", &row->count, row->key ? row->reason : "other reasons",
                      sizeof(row->reason));
}

/* Passes signals on until CHILD has ended. Those from the terminal have reached it already. */
static int await(pid_t child, const sigset_t *signals)
{
    int status;
    for (siginfo_t signal; waitpid(child, &status, WNOHANG) != child;)
        if (sigwaitinfo(signals, &signal) > 0 && signal.si_code <= 0 && signal.si_pid != child)
            kill(child, signal.si_signo);
    return status;
}

static int end_as(int status)
{
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, WTERMSIG(status));
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(WTERMSIG(status), SIG_DFL);
    raise(WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    return KILLED_BY + WTERMSIG(status);
}

/* The counts are of all the command's processes, however those end, so this one has to stay. */
static int watch(char **command, wfs_error *error)
{
    const wfs_tally *tally = make_tally(error);
    if (!tally)
        return wfs_fail_with(error, error);
    sigset_t signals;
    sigset_t before;
    sigfillset(&signals);
    /* So that a shell sees the job stop. */
    sigdelset(&signals, SIGTSTP);
    sigdelset(&signals, SIGTTIN);
    sigdelset(&signals, SIGTTOU);
    sigprocmask(SIG_BLOCK, &signals, &before);
    void (*on_child)(int) = signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        return wfs_fail(error, errno, "%s: cannot start it: %m", *command);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGCHLD, on_child);
        sigprocmask(SIG_SETMASK, &before, NULL);
        _exit(getppid() == parent ? become(command) : CANNOT_RUN);
    }
    /* Whoever is at the other end of a pipe sees it close when the command closes it. */
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    int status = await(child, &signals);
    report(tally);
    return end_as(status);
}

int wfs_command_run(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_TRY(prepare_environment(error));
    return arguments->verbose ? watch(arguments->command, error) : become(arguments->command);
}
