/* Turns quantised tensors into floats. */
#pragma once

#include "base/glob.h"
#include "format/derived/schemes/plan.h"

/* Does it to each one of PLAN's edit state whose name, or whose result's name, matches GLOB, or
 * fails. MATCHED counts the tensors that do, quantised or not. VISITS grows by the work beyond
 * matching.
 */
int wfs_edit_dequantize(wfs_plan *plan, const wfs_glob *glob, wfs_dtype dtype, size_t *matched,
                        uint64_t *visits);

/* For looking at values: MANIFEST with scales that are separate tensors applied and dropped. Such a
 * tensor's values are float32, but `info.dtype` stays the name of the type that is stored. One that
 * is not understood `is_undecoded`, and the result's warnings say what was done and what was not.
 * With IS_RAW, no such scale is applied at all. */
wfs_manifest *wfs_manifest_scaled(const wfs_manifest *manifest, const char *label, bool is_raw,
                                  wfs_error *error);
