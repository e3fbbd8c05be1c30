/* Finding the files that are installed with the library. */
#pragma once

/* The library that `weightfsctl run` preloads. */
#define WFS_RUN_PRELOAD "libweightfs-run.so"

/* The path of NAME in the library's directory. The caller frees it. */
char *wfs_beside_us(const char *name);
