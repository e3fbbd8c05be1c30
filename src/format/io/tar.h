/* Lists the files and hard links in a tar archive, without "./" at the start of their names. */
#pragma once

#include "format/io/archive.h"
#include "format/reader.h"

bool wfs_is_tar(const wfs_head *head);
/* Lists builder->source. Every member is a plain extent in it. */
int wfs_tar_read(wfs_archive *tar, const wfs_builder *builder, wfs_error *error);
