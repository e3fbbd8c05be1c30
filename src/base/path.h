/* Paths as text; nothing here looks at a file. */
#pragma once

#include "base/slice.h"

/* DIRECTORY/NAME, which the caller frees; NULL when memory runs out. */
char *wfs_path_join(const char *directory, const char *name);
/* The same for the real path DIRECTORY, which each "../" at the start of NAME shortens. */
char *wfs_path_from(const char *directory, const char *name);
/* The directory that PATH lies in, which the caller frees; or NULL. */
char *wfs_path_parent(const char *path);
/* What follows PATH's last slash, or all of it. */
const char *wfs_path_name(const char *path);
/* NAME without any "./" at its start. */
wfs_slice wfs_path_undotted(wfs_slice name);
/* Whether the real path INNER is OUTER or lies below it. */
bool wfs_path_within(const char *inner, const char *outer);
