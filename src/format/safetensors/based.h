/* The tensors of a packed file that is a difference, joined to those of its base.
 *
 * Discovery makes the base the one member of each packed checkpoint beside a WFS_BASE_FILE, and its
 * files that checkpoint's companions. The parsed base is the one input of the manifest. */
#pragma once

#include "decode/packed/difference.h"
#include "format/builder.h"
#include "format/files/fileset.h"

/* The path that SOURCE, a WFS_BASE_FILE, holds. The caller frees it. */
int wfs_base_path_read(wfs_source *source, char **path, wfs_error *error);
/* Gives PART, which has only some of the shards of WHOLE, the base of that, or the problem with it.
 * False when memory runs out. */
bool wfs_fileset_share_base(wfs_fileset *part, const wfs_fileset *whole);
/* Parses the base of FILESET, which the difference SOURCE is in. FILESET may be NULL. */
wfs_manifest *wfs_base_parse(const wfs_fileset *fileset, const wfs_source *source,
                             wfs_error *error);
/* The tensor of BASE that STORED may be changes to, or NULL. */
const wfs_manifest_tensor *wfs_base_find(const wfs_manifest *base,
                                         const wfs_manifest_tensor *stored);

/* For the reader of safetensors: gives the tensors from number FIRST on, which are sorted, their
 * decoders. */
int wfs_difference_describe(wfs_builder *builder, const wfs_difference *difference, size_t first,
                            wfs_error *error);
/* The manifest of the difference SOURCE alone, which may be cut short, with its `original`. */
wfs_manifest *wfs_difference_parse(wfs_source *source, const wfs_manifest *base, wfs_error *error);
