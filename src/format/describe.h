/* A checkpoint written out: as the JSON under meta/, and as the records of WFS_DESCRIBE_TENSORS. */
#pragma once

#include "base/slice.h"
#include "format/parse.h"

/* MANIFEST is NULL if the checkpoint cannot be read, and PROBLEM then says why. */
void wfs_describe_json(wfs_text *out, const wfs_fileset *fileset, const wfs_manifest *manifest,
                       const char *problem);
/* The line of such a JSON that has the metadata. */
wfs_slice wfs_described_metadata(const char *json);

void wfs_describe_records(wfs_text *out, const wfs_manifest *manifest);
/* A manifest with tensors but no sources. */
wfs_manifest *wfs_manifest_from_records(const char *records, size_t length, uint64_t version,
                                        uint64_t layout_size, wfs_error *error);
