/* The files that torch's tensors come in. Each function finds the pickles and the storages in
 * builder->source, and has the pickles walked. */
#pragma once

#include "format/io/tar.h"
#include "format/io/zip.h"
#include "format/pytorch/walk.h"

/* One pickle, in a container like that of LIKE. FOUND is as for wfs_torch_walk. */
int wfs_torch_read_pickle(const wfs_torch *like, const wfs_region *region, size_t *found,
                          wfs_error *error);
/* The legacy file that is the plain extent WHERE. */
int wfs_torch_read_legacy(wfs_builder *builder, wfs_extent where, wfs_error *error);
/* The distributed checkpoint whose .metadata is the plain extent HEAD. Its other files are in
 * FOLDER of TAR, or the builder's companions if that is NULL. */
int wfs_torch_read_distributed(wfs_builder *builder, wfs_extent head, const wfs_archive *tar,
                               const char *folder, wfs_error *error);

/* Whether it starts torch's own tar, rather than another. */
bool wfs_torch_is_tar(const wfs_head *head);
int wfs_torch_read_tar(wfs_builder *builder, const wfs_archive *archive, wfs_error *error);
/* Any other tar, which is named for what it is unless it is NeMo's. */
int wfs_torch_read_nemo(wfs_builder *builder, const wfs_archive *tar, wfs_error *error);

/* What torch.save wrote into the plain extent WHERE. LIKE gives the builder, the cost and the
 * prefix. */
int wfs_torch_read_saved(const wfs_torch *like, wfs_extent where, wfs_error *error);
/* The same for all of the file, which may also be TorchScript or an exported program. */
int wfs_torch_read_zip(wfs_builder *builder, wfs_error *error);

/* Whether a record of this name, in the folder, makes an archive an exported program. */
bool wfs_torch_is_export(wfs_slice record);
/* The root of ZIP is that folder. */
int wfs_torch_read_export(const wfs_torch *like, const wfs_archive *zip, wfs_error *error);
