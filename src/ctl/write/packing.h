/* Writes one safetensors file as a packed one, and checks what was written. */
#pragma once

#include "ctl/jobs.h"
#include "ctl/write/outputs.h"
#include "format/manifest.h"

/* MANIFEST is that of ORIGINAL alone. Adds twice its size to the progress of JOBS, and any further
 * pass to their total too. Writes a difference from BASE, unless that is NULL or saves nothing; it
 * is then set to NULL. */
int wfs_pack_file(wfs_source *original, const wfs_manifest *manifest, const wfs_manifest **base,
                  const wfs_output *output, wfs_jobs *jobs, wfs_error *error);
/* Waits until OUTPUT is on the disk, reads it back from there, and compares it with ORIGINAL. Adds
 * the size of that to the progress of JOBS. BASE is NULL unless it is a difference. */
int wfs_read_back(const wfs_output *output, bool is_packed, const wfs_manifest *base,
                  wfs_source *original, wfs_jobs *jobs, wfs_error *error);

/* Lays out what a file stands for: the `original` of DIFFERENCE, or if that is NULL, CONTENT of
 * SOURCE. */
int wfs_content_layout(wfs_source *source, const wfs_extent *content,
                       const wfs_manifest *difference, wfs_layout *layout, wfs_error *error);
