/* weightfsctl run: starts a program with the library preloaded that accelerates its copies, and
 * reads its model meanwhile. */
#include <dlfcn.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "ctl/command.h"
#include "ctl/run/sidecar.h"
#include "layout/settings.h"
#include "lib/fetch/prefetch.h"
#include "os/beside.h"
#include "preload/intercepted_copy.h"
#include "preload/interpose.h"
#include "preload/run_stats.h"
#include "source/http/environment.h"

/* glibc's loader replaces this by the processor's name, so a 32-bit program finds an empty library
 * of its own kind. musl's does not, finds nothing, and says nothing. */
#define PLATFORM "$PLATFORM"
/* For sitecustomize.py. */
#define SHARE_VARIABLE "WEIGHTFS_RUN_SHARE"
/* A shell's statuses. */
#define CANNOT_RUN 126
#define NOT_FOUND 127

/* Adds ITEM to a list with colons in the environment, unless an outer run has. */
static int extend(const char *variable, const char *item, bool goes_first, wfs_error *error)
{
    const char *list = getenv(variable);
    WFS_AUTOFREE char *fenced = wfs_format(":%s:", list ? list : "");
    WFS_AUTOFREE char *wanted = wfs_format(":%s:", item);
    if (fenced && wanted && strstr(fenced, wanted))
        return 0;
    WFS_AUTOFREE char *longer = NULL;
    if (!list || !*list)
        longer = strdup(item);
    else if (goes_first)
        longer = wfs_format("%s:%s", item, list);
    else
        longer = wfs_format("%s:%s", list, item);
    return longer && setenv(variable, longer, true) == 0 ? 0 : wfs_fail_memory(error);
}

static int check_option(void *settings, const char *option, wfs_error *error)
{
    if (wfs_option_value(option, "keep") || wfs_option_value(option, "gpu_limit"))
        return wfs_fail(error, EINVAL, "%s: run keeps no copy of its own on a GPU", option);
    return wfs_settings_apply(settings, option, error);
}

/* As far as that needs no look at a file. */
static int check_models(const char *const *models, const wfs_settings *settings, wfs_error *error)
{
    if (*models && settings->io == WFS_IO_DIRECT)
        return wfs_fail(error, EINVAL,
                        "--model fills the page cache, which io=direct does not use");
    for (; *models; models++)
        WFS_TRY(wfs_prefetch_check(*models, error));
    return 0;
}

/* They follow those of an outer run, and so win. */
static int pass_options(const char *options, wfs_error *error)
{
    const char *outer = getenv(WFS_OPTIONS_VARIABLE);
    WFS_AUTOFREE char *all = wfs_format("%s,%s", outer ? outer : "", options);
    if (!all || setenv(WFS_OPTIONS_VARIABLE, all + !outer, true) < 0)
        return wfs_fail_memory(error);
    return 0;
}

/* Where it was installed, or beside the library in a build directory. */
static char *find_directory(wfs_error *error)
{
    static const char *const places[] = {WFS_LIBRARY_TO_RUN, "run"};
    for (size_t i = 0; i < WFS_COUNT(places); i++) {
        WFS_AUTOFREE char *place = wfs_beside_us(places[i]);
        WFS_AUTOFREE char *found = place ? realpath(place, NULL) : NULL;
        WFS_AUTOFREE char *hook = found ? wfs_path_join(found, "sitecustomize.py") : NULL;
        if (hook && access(hook, R_OK) == 0)
            return WFS_STEAL(found);
    }
    WFS_AUTOFREE char *wanted = wfs_beside_us(WFS_LIBRARY_TO_RUN);
    if (!wanted)
        return wfs_fail_memory_null(error);
    return wfs_fail_null(error, ENOENT, "%s: the files of run are missing; install weightfs again",
                         wanted);
}

static int prepare_environment(bool is_verbose, wfs_error *error)
{
    WFS_AUTOFREE char *directory = find_directory(error);
    if (!directory)
        return wfs_fail_with(error, error);
    if (strpbrk(directory, ":;$"))
        return wfs_fail(error, EINVAL, "%s: nothing can be preloaded from a path with : ; or $",
                        directory);
    WFS_AUTOFREE char *folder = wfs_path_join(directory, PLATFORM);
    WFS_AUTOFREE char *library = folder ? wfs_path_join(folder, WFS_RUN_PRELOAD) : NULL;
    if (!library)
        return wfs_fail_memory(error);
    /* Some sandboxes name no platform. The loader would then complain in every process. */
    if (!dlopen(library, RTLD_LAZY | RTLD_LOCAL)) {
        if (is_verbose)
            wfs_log("nothing can be accelerated: %s", dlerror());
        return 0;
    }
    /* A space ends a path in LD_PRELOAD, but not here. */
    bool has_space = strchr(directory, ' ');
    if (has_space)
        WFS_TRY(extend("LD_LIBRARY_PATH", folder, false, error));
    WFS_TRY(extend("LD_PRELOAD", has_space ? WFS_RUN_PRELOAD : library, false, error));
    /* For a program that has default options of its own, which hide those of interpose.c. */
    WFS_TRY(extend("ASAN_OPTIONS", WFS_ASAN_OPTION, true, error));
    return extend("PYTHONPATH", directory, true, error);
}

static int run_program(const wfs_arguments *arguments, wfs_error *error)
{
    wfs_settings settings = {0};
    if (wfs_option_each(arguments->options, check_option, &settings, error) < 0 ||
        check_models(arguments->models, &settings, error) < 0)
        return wfs_wrong_usage(&wfs_command_run, error->message);
    if (arguments->options)
        WFS_TRY(pass_options(arguments->options, error));
    WFS_TRY(prepare_environment(arguments->verbose, error));
    if (arguments->share && setenv(SHARE_VARIABLE, "1", true) < 0)
        return wfs_fail_memory(error);
    wfs_sidecar_job job = {arguments->models, .is_verbose = arguments->verbose,
                           .shares = arguments->share};
    if (settings.io != WFS_IO_DIRECT && !wfs_getenv_flag(WFS_NO_PREFETCH_VARIABLE))
        job.arguments = (const char *const *)arguments->command + 1;
    WFS_TRY(wfs_sidecar_start(&job, error));
    execvp(*arguments->command, arguments->command);
    int code = errno;
    wfs_log("%s: %m", *arguments->command);
    if (arguments->verbose)
        wfs_run_stats_end(getenv(WFS_RUN_STATS_VARIABLE));
    return code == ENOENT ? NOT_FOUND : CANNOT_RUN;
}

const wfs_command wfs_command_run = {
    .name = "run",
    .words = "-- PROGRAM [ARGUMENT...]",
    .least = 1,
    .most = INT_MAX,
    .expects = "a program",
    .runs_a_program = true,
    .summary = "run a program unchanged, and speed up the loading of its model",
    .options =
        {
            {"model", "read this model while the program starts; may be repeated"},
            {"share", "have PyTorch programs share one copy of their weights on the GPU"},
            {"verbose", "say at the end what was read ahead and accelerated"},
            {"options", "how to copy, as in threads=8,io=direct"},
        },
    .example = "run -v -- python serve.py",
    .run = run_program,
};
