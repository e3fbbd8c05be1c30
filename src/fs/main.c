/* weightfs: a mount, or a service alone. Exit status: 0 fine, 1 it failed, 2 wrong usage. */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "backend/worker/client.h"
#include "base/size.h"
#include "base/text.h"
#include "fs/kernel/session.h"
#include "os/beside.h"
#include "os/daemonize.h"
#include "os/watch.h"
#include "service/server/standalone.h"
#include "source/stores/remote_store.h"

/* A program under `weightfsctl run` may have started us. In the GPUs' workers, its library would
 * count their copies as the program's, and evict every idle copy if memory ran out. */
static void leave_run(void)
{
    const char *given = getenv("LD_PRELOAD");
    WFS_AUTOFREE char *list = given && strstr(given, WFS_RUN_PRELOAD) ? strdup(given) : NULL;
    if (!list)
        return;
    WFS_AUTO(wfs_text) others = {0};
    for (char *rest = list, *item; (item = strsep(&rest, ": "));)
        if (*item && strcmp(basename(item), WFS_RUN_PRELOAD) != 0)
            wfs_text_printf(&others, "%s%s", others.length ? ":" : "", item);
    if (!others.failed)
        setenv("LD_PRELOAD", others.length ? others.data : "", true);
}

static void prepare_process(void)
{
    leave_run();
    /* A closed standard descriptor would be taken by the first file opened. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDWR);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    /* Reply buffers are reused from the heap, and the large blocks of parsing go back at once. */
    mallopt(M_MMAP_THRESHOLD, 2 * WFS_MIB);
    mallopt(M_TRIM_THRESHOLD, 4 * WFS_MIB);
    signal(SIGPIPE, SIG_IGN);
}

static int open_and_run(wfs_mount *mount, const wfs_options *options, int ready, wfs_error *error)
{
    WFS_TRY(wfs_mount_open(mount, options, error));
    if (!options->has_own_service)
        WFS_TRY(wfs_delegation_open(&mount->service.delegation, mount->mountpoint, error));
    /* The caller's directory should stay free to unmount. But a URL's settings, such as a CA bundle
     * or a credential_process, may be relative to it, and are used again later. */
    if (!wfs_is_url(options->source) && chdir("/") < 0)
        return wfs_fail(error, errno, "/: %m");
    return wfs_session_run(mount, ready, error);
}

/* A failure is told before the mount is cleared, which the watchdog may have to cut short. */
static int serve(const wfs_options *options, int ready)
{
    WFS_AUTO(wfs_mount) mount;
    wfs_error error;
    if (open_and_run(&mount, options, ready, &error) < 0) {
        wfs_log("%s", error.message);
        mount.has_failed = true;
    }
    return mount.has_failed;
}

int main(int argc, char **argv)
{
    wfs_watch_enable();
    if (argc == 2 && strcmp(argv[1], WFS_WORKER_ARGUMENT) == 0)
        return wfs_worker_main();
    prepare_process();
    if (argc == 3 && strcmp(argv[1], WFS_ON_DEMAND_ARGUMENT) == 0)
        return wfs_serve_on_demand(argv[2]);
    WFS_AUTO(wfs_options) options = {0};
    wfs_error error;
    int result = wfs_options_parse(&options, argc, argv, &error);
    if (result < 0)
        wfs_log("%s", error.message);
    if (result)
        return result < 0 ? 2 : 0;
    if (options.serves)
        return wfs_serve(&options.settings, options.socket);

    int ready = -1;
    int status = 0;
    int handed_over = wfs_is_descriptor_mountpoint(options.mountpoint)
                          ? (int)strtol(strrchr(options.mountpoint, '/') + 1, NULL, 10)
                          : -1;
    if (!options.foreground)
        result = wfs_background_fork(handed_over, &ready, &status, &error);
    if (result == 0)
        return serve(&options, ready);
    if (result < 0)
        wfs_log("%s", error.message);
    return result < 0 ? 1 : status;
}
