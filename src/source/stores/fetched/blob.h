/* Fetching one version of a file into its folder's blobs/.
 *
 * The writer holds the flock that huggingface_hub takes for that blob. It writes in order, to
 * NAME.weightfs.incomplete, which ends in a mark: how many bytes have been flushed. A later writer
 * goes on from the mark, so nothing that a power cut may have spoilt is kept. The file gets its
 * name once its hash, if the store gives one, matches, and it is on the disk. */
#pragma once

#include "source/stores/remote_source.h"

/* Does nothing if the folder has the file. Adds its bytes to DONE as they are written. */
int wfs_blob_fetch(const wfs_remote_entry *entry, _Atomic uint64_t *done, wfs_error *error);
