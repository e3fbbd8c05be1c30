/* Turns quantised tensors into floats. */
#pragma once

#include "base/glob.h"
#include "format/derived/config.h"
#include "format/derived/draft.h"

/* Does it to each one whose name, or whose result's name, matches GLOB. MATCHED counts the tensors
 * that do, quantised or not. */
int wfs_draft_dequantize(wfs_draft *draft, wfs_configs *configs, const wfs_glob *glob,
                         wfs_dtype dtype, size_t *matched, wfs_error *error);

/* For looking at values: MANIFEST with scales that are separate tensors applied and dropped. Such a
 * tensor's values are float32, but `info.dtype` stays the name of the type that is stored. The
 * result's warnings say what was done and what was not. MANIFEST must outlive it. */
wfs_manifest *wfs_manifest_scaled(const wfs_manifest *manifest, const char *label,
                                  wfs_error *error);
