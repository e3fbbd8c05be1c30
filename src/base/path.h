/* Paths as text; nothing here looks at a file. */
#pragma once

#include <stdbool.h>

/* DIRECTORY/NAME, which the caller frees; NULL when memory runs out. */
char *wfs_path_join(const char *directory, const char *name);
/* Whether the real path INNER is OUTER or lies below it. */
bool wfs_path_within(const char *inner, const char *outer);
