/* The memory in which the processes under `weightfsctl run -v` count their copies for the sidecar
 * (ctl/run/sidecar.h). They reach it by a path, since a program may close what its children
 * would inherit. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* "PID RANDOM PATH", with the program's pid. A process that outlives the run could find some other
 * file at PATH, so the run stats starts with this text. */
#define WFS_RUN_STATS_VARIABLE "WEIGHTFS_RUN_STATS"
#define WFS_RUN_STATS_NAME_SIZE 96
#define WFS_RUN_STATS_REASONS 32

typedef enum wfs_run_stats_stage {
    WFS_RUN_STATS_COUNTING,
    WFS_RUN_STATS_ENDED,
    WFS_RUN_STATS_REPORTED,
} wfs_run_stats_stage;

typedef struct wfs_count {
    _Atomic uint64_t bytes;
    _Atomic uint64_t copies;
} wfs_count;

typedef struct wfs_run_stats {
    char name[WFS_RUN_STATS_NAME_SIZE];
    _Atomic uint32_t stage;    /* a futex */
    _Atomic double first_copy; /* when one that may be weights was first seen; CLOCK_MONOTONIC */
    wfs_count accelerated;
    struct wfs_left {
        _Atomic uint64_t key; /* whoever sets it writes the reason; the last row has neither */
        char reason[256];
        wfs_count count;
    } left[WFS_RUN_STATS_REASONS];
} wfs_run_stats;

/* Whether this process has a run stats to count in. */
bool wfs_run_stats_is_open(void);
/* Counts a copy there, if so. REASON is NULL for one that was accelerated. */
void wfs_run_stats_record(uint64_t length, const char *reason);

/* Moves on to STAGE, if the one before it holds. */
void wfs_run_stats_advance(wfs_run_stats *stats, wfs_run_stats_stage stage);
/* Waits a second at most for STAGE to pass. True if it has. */
bool wfs_run_stats_wait(wfs_run_stats *stats, wfs_run_stats_stage stage);
/* Has the run stats of that name reported, and waits for that. A signal handler may call it. */
void wfs_run_stats_end(const char *name);
