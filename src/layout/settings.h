/* The options that the daemon and the library share. Plain data, so a worker can be sent a copy. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "layout/layout.h"
#include "os/numa.h"

typedef enum wfs_copy_path {
    WFS_PATH_AUTO,
    WFS_PATH_STAGED,
    WFS_PATH_MAPPED,
} wfs_copy_path;

/* From WEIGHTFS_TUNING, for benchmarks and tests; no part of the interface. 0 means the default. */
typedef struct wfs_tuning {
    uint64_t staged_chunk;
    uint64_t staged_ring;
    uint64_t mapped_chunk;
    uint64_t streams;
    uint64_t fetchers; /* of a mount, which then work however busy the machine is */
    double linger;     /* seconds for which a service on demand outlives its last use */
    bool side;         /* wait for the side context, however small the copy */
    bool kernel;       /* use the copy kernel even where a copy engine would do */
} wfs_tuning;

typedef struct wfs_settings {
    uint64_t gpu_limit;
    uint64_t host_limit;
    double keep;
    bool pin;
    bool verbose;
    bool owns_gpu; /* no option: this process is a worker, and runs no kernels of a program */
    wfs_copy_path copy;
    wfs_io io;
    uint64_t threads; /* 0 lets each job choose */
    wfs_numa numa;
    wfs_tuning tuning;
} wfs_settings;

int wfs_settings_init(wfs_settings *settings, wfs_error *error);
/* Applies one "name" or "name=value". Returns 1, with no error, for a name that is not ours. */
int wfs_settings_apply(wfs_settings *settings, const char *option, wfs_error *error);
/* Applies a comma-separated list, in which every name must be ours. */
int wfs_settings_apply_list(wfs_settings *settings, const char *list, wfs_error *error);

/* Whether they leave the way of copying at its defaults. */
bool wfs_settings_copy_plainly(const wfs_settings *settings);

/* Gives TAKE each option of a comma-separated LIST. It returns 1 for one that it does not know. */
typedef int (*wfs_option_taker)(void *context, const char *option, wfs_error *error);
int wfs_option_each(const char *list, wfs_option_taker take, void *context, wfs_error *error);
/* What follows "NAME=" in OPTION, "" for NAME alone, or NULL for another name. */
const char *wfs_option_value(const char *option, const char *name);
/* Parses VALUE, blaming OPTION. */
int wfs_option_seconds(const char *option, const char *value, double *seconds, wfs_error *error);
int wfs_option_flag(const char *option, const char *value, bool *flag, wfs_error *error);
int wfs_option_size(const char *option, const char *value, uint64_t *size, wfs_error *error);
