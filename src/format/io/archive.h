/* The files in a zip or a tar archive, and where the bytes of each lie. */
#pragma once

#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"
#include "base/text.h"
#include "decode/extent.h"

typedef struct wfs_member {
    wfs_slice name; /* NUL-terminated */
    wfs_extent extent;
} wfs_member;

/* Owns all that it points to. Zero is an empty archive. */
typedef struct wfs_archive {
    wfs_member *members; /* in the archive's order, without folders */
    size_t count;
    wfs_slice root;    /* the start of the names that are looked for; its reader may set that */
    wfs_table by_name; /* of a repeated name the last, which is the one that unpacking leaves */
    wfs_text sought;   /* as long as the longest name, so that no lookup runs out of memory */
    wfs_pool pool;
} wfs_archive;

void wfs_archive_clear(wfs_archive *archive);
int wfs_archive_add(wfs_archive *archive, wfs_slice name, wfs_extent extent, wfs_error *error);
/* The member whose name is the root, PREFIX and NAME; or NULL. */
const wfs_member *wfs_archive_find(const wfs_archive *archive, const char *prefix, wfs_slice name);
