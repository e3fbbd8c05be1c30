/* Shell-style patterns for names: `*`, `?`, `[a-c]`, `[!a-c]`, and `\` before a character for
 * itself.
 *
 * fnmatch has no way to say what each `*` matched, and stops at a NUL. */
#pragma once

#include "base/slice.h"
#include "base/text.h"

#define WFS_MAX_STARS 16

/* A match may read as many bytes as the name's length times the pattern's. A meter counts what each
 * reads beyond an allowance, which the names of real models stay within. */
#define WFS_GLOB_ALLOWANCE 512
#define WFS_GLOB_BUDGET 300000000

typedef struct wfs_glob_meter {
    uint64_t excess;
} wfs_glob_meter;

static inline void wfs_glob_meter_add(wfs_glob_meter *meter, uint64_t bytes)
{
    if (bytes > WFS_GLOB_ALLOWANCE)
        meter->excess += bytes - WFS_GLOB_ALLOWANCE;
}

static inline bool wfs_glob_meter_is_spent(const wfs_glob_meter *meter)
{
    return meter->excess > WFS_GLOB_BUDGET;
}

/* Borrows the pattern and the meter. */
typedef struct wfs_glob {
    wfs_slice pieces[WFS_MAX_STARS + 1]; /* between the stars */
    size_t stars;
    wfs_glob_meter *meter; /* or NULL. Once it is spent nothing matches, so its owner must look. */
} wfs_glob;

/* False if it has too many stars. */
bool wfs_glob_parse(wfs_glob *glob, wfs_slice pattern);
/* CAPTURES, unless NULL, receives what each star stood for. Each takes as much as it can, the first
 * one first. */
bool wfs_glob_match(const wfs_glob *glob, wfs_slice name, wfs_slice captures[WFS_MAX_STARS]);
/* Appends GLOB with CAPTURES in place of its stars. */
void wfs_glob_fill(wfs_text *out, const wfs_glob *glob, const wfs_slice *captures);
