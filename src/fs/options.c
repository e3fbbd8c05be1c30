#include "fs/options.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "discover/hub.h"
#include "source/http/url.h"
#include "source/stores/remote_store.h"

#define DEFAULT_REFRESH 1

static const char usage[] =
    "usage: weightfs SOURCE MOUNTPOINT [-f] [-o OPTION,...]\n"
    "       weightfs --serve [-o OPTION,...]\n"
    "\n"
    "Mounts a directory of model weights, or one checkpoint, read-only, with each\n"
    "tensor as a file. SOURCE may be an hf://, s3:// or http(s):// URL.\n"
    "`fusermount3 -u MOUNTPOINT` or `umount` ends the mount.\n"
    "To list, check, fetch or load a checkpoint, see `weightfsctl --help`.\n"
    "\n"
    "  --serve             mount nothing, and keep this user's resident copies, in the\n"
    "                      foreground; without it, such a service starts on demand\n"
    "  -f                  stay in the foreground, and log to stderr\n"
    "  -h, --help          show this help\n"
    "  -V, --version       show the version\n"
    "\n"
    "Options for -o (with one of these, preload or allow_other, a mount keeps its\n"
    "resident copies apart from those of this user's service):\n"
    "  gpu_limit=SIZE      most memory for resident copies on each GPU (all that is free)\n"
    "  host_limit=SIZE     most host memory for resident copies and pinned pages\n"
    "                      (a quarter of the RAM or of the cgroup's limit)\n"
    "  keep=SECONDS        how long an unused resident copy or GPU worker stays (600)\n"
    "  pin                 keep source pages registered with the GPU between copies\n"
    "  copy=WAY            auto, staged or mapped: the way to the GPU (auto)\n"
    "  io=MODE             auto, buffered or direct: how sources are read (auto)\n"
    "  threads=N           threads that read for one copy (chosen for each)\n"
    "  numa=STRATEGY       disabled, distribute, isolate, numactl or mirror (disabled)\n"
    "  verbose             log what each copy waited for, and its way to the GPU\n"
    "  socket=PATH         the socket, or a directory for it\n"
    "\n"
    "Only for a mount:\n"
    "  refresh=SECONDS     how soon a change in SOURCE shows (1)\n"
    "  preload             copy a tensor to host memory when it is opened, and let the\n"
    "                      kernel serve it (needs passthrough; see `weightfsctl status`)\n"
    "  allow_other         let other users read what they could read in SOURCE\n"
    "  gpu_other           let those users make GPU requests too\n";

void wfs_options_clear(wfs_options *options)
{
    free(options->source);
    free(options->mountpoint);
    free(options->socket);
    free(options->for_mounts);
    free(options->mount_options);
}

static bool is_among(const char *option, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (wfs_option_value(option, names[i]))
            return true;
    return false;
}

static int apply_mount_option(wfs_options *options, const char *option, wfs_error *error)
{
    const char *value;
    if (!options->for_mounts && !(options->for_mounts = strdup(option)))
        return wfs_fail_memory(error);
    if ((value = wfs_option_value(option, "refresh")))
        return wfs_option_seconds(option, value, &options->refresh, error);
    if ((value = wfs_option_value(option, "gpu_other")))
        return wfs_option_flag(option, value, &options->gpu_other, error);
    if ((value = wfs_option_value(option, "preload")))
        return wfs_option_flag(option, value, &options->preload, error);
    static const char *const sharing[] = {"allow_other", "allow_root"};
    static const char *const passed[] = {
        "auto_unmount", "debug", "fsname", "context", "fscontext",          "defcontext",
        "rootcontext",  "exec",  "noexec", "noatime", "default_permissions"};
    /* What mount(8) passes on from fstab. The mount is always ro, nosuid and nodev. */
    static const char *const ignored[] = {"ro",     "rw",       "dev",    "nodev",   "suid",
                                          "nosuid", "defaults", "auto",   "noauto",  "nofail",
                                          "user",   "users",    "nouser", "_netdev", "relatime",
                                          "atime",  "subtype",  "comment"};
    if (is_among(option, ignored, WFS_COUNT(ignored)) || strncmp(option, "x-", 2) == 0)
        return 0;
    bool shares = is_among(option, sharing, WFS_COUNT(sharing));
    if (!shares && !is_among(option, passed, WFS_COUNT(passed)))
        return wfs_fail(error, EINVAL, "%s: no such option; `weightfs --help` lists them", option);
    options->shared |= shares;
    options->foreground |= strcmp(option, "debug") == 0;
    return fuse_opt_add_opt_escaped(&options->mount_options, option) < 0 ? wfs_fail_memory(error)
                                                                         : 0;
}

static int apply(void *context, const char *option, wfs_error *error)
{
    wfs_options *options = context;
    const char *value = wfs_option_value(option, "socket");
    if (value) {
        if (!*value)
            return wfs_fail(error, EINVAL, "%s: give a path", option);
        options->has_own_service = true;
        free(options->socket);
        return (options->socket = strdup(value)) ? 0 : wfs_fail_memory(error);
    }
    int result = wfs_settings_apply(&options->settings, option, error);
    if (result > 0)
        return apply_mount_option(options, option, error);
    options->has_own_service = true;
    return result;
}

static int parse_flags(wfs_options *options, int argc, char **argv, wfs_error *error)
{
    static const struct option words[] = {{"help", no_argument, NULL, 'h'},
                                          {"serve", no_argument, NULL, 'S'},
                                          {"version", no_argument, NULL, 'V'},
                                          {0}};
    for (int flag; (flag = getopt_long(argc, argv, ":fo:hV", words, NULL)) != -1;) {
        if (flag == 'h' || flag == 'V') {
            fputs(flag == 'h' ? usage : "weightfs " WFS_VERSION "\n", stdout);
            return 1;
        }
        if (flag == 'f')
            options->foreground = true;
        else if (flag == 'S')
            options->serves = true;
        else if (flag == 'o')
            WFS_TRY(wfs_option_each(optarg, apply, options, error));
        else if (flag == ':')
            return wfs_fail(error, EINVAL, "-o needs a list of options; see `weightfs --help`");
        else
            return wfs_fail(error, EINVAL, "%s: no such flag; `weightfs --help` lists them",
                            optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
    }
    return 0;
}

/* Any user can read a process's arguments for as long as it runs. */
static int hide_secrets(char *argument, wfs_error *error)
{
    if (!wfs_is_url(argument))
        return 0;
    WFS_AUTOFREE char *shown = wfs_url_public(argument);
    if (!shown)
        return wfs_fail_memory(error);
    strncpy(argument, shown, strlen(argument));
    return 0;
}

/* Before the flags are read, since those would be weightfsctl's too. */
static int refuse_command(const char *word, wfs_error *error)
{
    static const char *const commands[] = {"bench",  "cat",   "check",  "diff",  "evict",
                                           "export", "fetch", "load",   "ls",    "pack",
                                           "run",    "stats", "status", "unpack"};
    for (size_t i = 0; i < WFS_COUNT(commands); i++)
        if (strcmp(word, commands[i]) == 0 && access(word, F_OK) < 0)
            return wfs_fail(error, EINVAL,
                            "%s is a command of weightfsctl: run `weightfsctl %s ...`; weightfs "
                            "only mounts and serves",
                            word, word);
    return 0;
}

int wfs_options_parse(wfs_options *options, int argc, char **argv, wfs_error *error)
{
    *options = (wfs_options){.refresh = DEFAULT_REFRESH};
    WFS_TRY(wfs_settings_init(&options->settings, error));
    if (argc > 1)
        WFS_TRY(refuse_command(argv[1], error));
    int result = parse_flags(options, argc, argv, error);
    if (result)
        return result;
    if (argc > optind) {
        char *cached = wfs_hub_find(argv[optind]);
        options->source = cached ? cached : strdup(argv[optind]);
    }
    for (int i = optind; i < argc; i++)
        WFS_TRY(hide_secrets(argv[i], error));
    if (options->serves && argc > optind)
        return wfs_fail(error, EINVAL, "%s: --serve mounts nothing, and takes no path",
                        argv[optind]);
    if (options->serves && options->for_mounts)
        return wfs_fail(error, EINVAL, "%s: that option is for a mount, not for --serve",
                        options->for_mounts);
    if (options->serves)
        return 0;
    /* Preloaded tensors count against the same host_limit= as its other copies. */
    if (options->shared || options->preload || getenv("CUDA_VISIBLE_DEVICES"))
        options->has_own_service = true;
    if (argc - optind != 2)
        return wfs_fail(error, EINVAL,
                        "give a SOURCE and a MOUNTPOINT, as in `weightfs ./model /mnt/model`; see "
                        "`weightfs --help`");
    /* The user's service could load nothing before all of it had been fetched. */
    options->has_own_service |= wfs_is_url(argv[optind]);
    options->mountpoint = strdup(argv[optind + 1]);
    return options->source && options->mountpoint ? 0 : wfs_fail_memory(error);
}
