/* The memory in which the processes under `weightfsctl run -v` count their copies for the reporter
 * (ctl/reporter.h). They reach it by a path, since a program may close what its children would
 * inherit. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* "PID RANDOM PATH", with the program's pid. A process that outlives the run could find some other
 * file at PATH, so the tally starts with this text. */
#define WFS_TALLY_VARIABLE "WEIGHTFS_TALLY"
#define WFS_TALLY_NAME_SIZE 96
#define WFS_TALLY_REASONS 32

typedef enum wfs_tally_stage {
    WFS_TALLY_COUNTING,
    WFS_TALLY_ENDED,
    WFS_TALLY_REPORTED,
} wfs_tally_stage;

typedef struct wfs_count {
    _Atomic uint64_t bytes;
    _Atomic uint64_t copies;
} wfs_count;

typedef struct wfs_tally {
    char name[WFS_TALLY_NAME_SIZE];
    _Atomic uint32_t stage; /* a futex */
    wfs_count carried;
    struct wfs_left {
        _Atomic uint64_t key; /* whoever sets it writes the reason; the last row has neither */
        char reason[256];
        wfs_count count;
    } left[WFS_TALLY_REASONS];
} wfs_tally;

/* Whether this process has a tally to count in. */
bool wfs_tally_is_open(void);
/* Counts a copy there, if so. REASON is NULL for one that was carried. */
void wfs_tally_record(uint64_t length, const char *reason);

/* Moves on to STAGE, if the one before it holds. */
void wfs_tally_advance(wfs_tally *tally, wfs_tally_stage stage);
/* Waits a second at most for STAGE to pass. True if it has. */
bool wfs_tally_wait(wfs_tally *tally, wfs_tally_stage stage);
/* Has the tally of that name reported, and waits for that. A signal handler may call it. */
void wfs_tally_end(const char *name);
