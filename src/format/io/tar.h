/* The files in a tar archive, and where the bytes of each lie. */
#pragma once

#include "format/reader.h"

typedef struct wfs_tar_member {
    const char *name;  /* without "./" at its start */
    wfs_extent extent; /* plain */
} wfs_tar_member;

/* Owns all that it points to. Zero is an empty archive. */
typedef struct wfs_tar {
    wfs_tar_member *members; /* the regular files, in order */
    size_t count;
    wfs_table by_name; /* of a repeated name the last, which is the one that unpacking leaves */
    wfs_pool pool;
} wfs_tar;

void wfs_tar_clear(wfs_tar *tar);
bool wfs_is_tar(const wfs_head *head);
/* Lists builder->source. Every member lies in it. */
int wfs_tar_read(wfs_tar *tar, const wfs_builder *builder, wfs_error *error);
/* The member FOLDER followed by NAME, or NULL. */
const wfs_tar_member *wfs_tar_find(const wfs_tar *tar, wfs_slice folder, wfs_slice name);
