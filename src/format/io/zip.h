/* Lists the files in a zip archive. */
#pragma once

#include "format/io/archive.h"
#include "format/reader.h"

/* Lists the archive that is the plain extent WHERE of builder->source. Every member lies in it. */
int wfs_zip_read(wfs_archive *zip, const wfs_builder *builder, wfs_extent where, wfs_error *error);

/* Whether HEAD starts an archive, and if so as much of its first member's name as HEAD has. */
bool wfs_zip_first_name(const wfs_head *head, wfs_slice *name);
