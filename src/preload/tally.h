/* What `weightfsctl run -v` shares with the library that it preloads into its command. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* "TOKEN PATH". A process that outlives the run could find some other file there, so the tally
 * starts with the token. */
#define WFS_TALLY_VARIABLE "WEIGHTFS_TALLY"
#define WFS_TALLY_REASONS 32

typedef struct wfs_count {
    _Atomic uint64_t bytes;
    _Atomic uint64_t copies;
} wfs_count;

typedef struct wfs_tally {
    uint64_t token;
    wfs_count carried;
    struct wfs_left {
        _Atomic uint64_t key; /* whoever sets it writes the reason; the last row has neither */
        char reason[256];
        wfs_count count;
    } left[WFS_TALLY_REASONS];
} wfs_tally;
