/* Finding the files that are installed with the library. */
#pragma once

/* The path of NAME in the library's directory. The caller frees it. */
char *wfs_beside_us(const char *name);
