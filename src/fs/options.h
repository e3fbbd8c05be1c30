/* The daemon's command line. */
#pragma once

#include <fuse_opt.h>

#include "layout/settings.h"

/* Owns its strings. */
typedef struct wfs_options {
    char *source; /* a URL may hold secrets, so it is never shown */
    char *mountpoint;
    char *socket;        /* or NULL */
    char *mount_options; /* those that libfuse and the kernel are to see */
    bool serves;         /* without a mount, so with neither SOURCE nor MOUNTPOINT */
    char *for_mounts;    /* the first option that only a mount takes, or NULL */
    bool foreground;
    bool shared;          /* allow_other or allow_root */
    bool has_own_service; /* an option or a variable asks for what the user's would not give */
    bool gpu_other;
    bool preload;
    double refresh;
    wfs_settings settings;
} wfs_options;

/* Returns 1 if it has answered --help or --version. */
int wfs_options_parse(wfs_options *options, int argc, char **argv, wfs_error *error);
void wfs_options_clear(wfs_options *options);
