/* Shell-style patterns for names: `*`, `?`, `[a-c]`, `[!a-c]`, and `\` before a character for
 * itself.
 *
 * fnmatch has no way to say what each `*` matched, and stops at a NUL. */
#pragma once

#include "base/slice.h"
#include "base/text.h"

#define WFS_MAX_STARS 16

/* Borrows the pattern. */
typedef struct wfs_glob {
    wfs_slice pieces[WFS_MAX_STARS + 1]; /* between the stars */
    size_t stars;
} wfs_glob;

/* False if it has too many stars. */
bool wfs_glob_parse(wfs_glob *glob, wfs_slice pattern);
/* CAPTURES, unless NULL, receives what each star stood for. Each takes as much as it can, the first
 * one first. */
bool wfs_glob_match(const wfs_glob *glob, wfs_slice name, wfs_slice captures[WFS_MAX_STARS]);
/* Appends GLOB with CAPTURES in place of its stars. */
void wfs_glob_fill(wfs_text *out, const wfs_glob *glob, const wfs_slice *captures);
