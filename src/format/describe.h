/* A checkpoint written out: as the JSON under meta/, and as the records of WFS_DESCRIBE_TENSORS. */
#pragma once

#include "format/candidate.h"

/* MODEL is NULL if the checkpoint cannot be read, and PROBLEM then says why. */
void wfs_describe_json(wfs_text *out, const wfs_candidate *candidate, const wfs_model *model,
                       const char *problem);

void wfs_describe_records(wfs_text *out, const wfs_model *model);
/* A model with tensors but no sources. */
wfs_model *wfs_model_from_records(const char *records, size_t length, uint64_t version,
                                  uint64_t layout_size, wfs_error *error);
