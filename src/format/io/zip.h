/* The members of a zip archive, and where the bytes of each lie. */
#pragma once

#include "format/reader.h"

typedef struct wfs_zip_member {
    wfs_slice name; /* NUL-terminated */
    wfs_extent extent;
} wfs_zip_member;

/* Owns all that it points to. Zero is an empty archive. */
typedef struct wfs_zip {
    wfs_zip_member *members; /* in the order of the directory, without folders */
    size_t count;
    wfs_table by_name;
    wfs_pool pool;
} wfs_zip;

void wfs_zip_clear(wfs_zip *zip);
/* Lists the archive that is the plain extent WHERE of builder->source. Every member lies in it. */
int wfs_zip_read(wfs_zip *zip, const wfs_builder *builder, wfs_extent where, wfs_error *error);
const wfs_zip_member *wfs_zip_find(const wfs_zip *zip, const char *name, size_t length);

/* Whether HEAD starts an archive, and if so as much of its first member's name as HEAD has. */
bool wfs_zip_first_name(const wfs_head *head, wfs_slice *name);
