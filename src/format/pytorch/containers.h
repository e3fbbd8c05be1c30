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
int wfs_torch_read_distributed(wfs_builder *builder, wfs_extent head, const wfs_tar *tar,
                               wfs_slice folder, wfs_error *error);

/* Whether it starts torch's own tar, rather than another. */
bool wfs_torch_is_tar(const wfs_head *head);
int wfs_torch_read_tar(wfs_builder *builder, const wfs_tar *archive, wfs_error *error);
/* Any other tar, which is named for what it is unless it is NeMo's. */
int wfs_torch_read_nemo(wfs_builder *builder, const wfs_tar *tar, wfs_error *error);

/* An archive of torch's, whose records lie in one folder of any name. Zero is an empty one. */
typedef struct wfs_torch_zip {
    wfs_zip zip;
    wfs_text path; /* starts with that folder */
    size_t root_length;
    const char *storages; /* the folder in it that has those of the present pickle */
} wfs_torch_zip;

void wfs_torch_zip_clear(wfs_torch_zip *zip);
/* The record whose name is PREFIX and NAME, or NULL. */
const wfs_zip_member *wfs_torch_zip_find(wfs_torch_zip *zip, const char *prefix, wfs_slice name);
/* What torch.save wrote into the plain extent WHERE. LIKE gives the builder, the cost and the
 * prefix. */
int wfs_torch_read_saved(const wfs_torch *like, wfs_extent where, wfs_error *error);
/* The same for all of the file, which may also be TorchScript or an exported program. */
int wfs_torch_read_zip(wfs_builder *builder, wfs_error *error);

/* Whether a record of this name, in the folder, makes an archive an exported program. */
bool wfs_torch_is_export(wfs_slice record);
int wfs_torch_read_export(const wfs_torch *like, wfs_torch_zip *zip, wfs_error *error);
