/* Writes one safetensors file as a packed one, and checks what was written. */
#pragma once

#include "ctl/jobs.h"
#include "ctl/write/outputs.h"
#include "format/manifest.h"

/* MANIFEST is that of ORIGINAL alone. Adds twice its size to the progress of JOBS. */
int wfs_pack_file(wfs_source *original, const wfs_manifest *manifest, const wfs_output *output,
                  wfs_jobs *jobs, wfs_error *error);
/* Waits until OUTPUT is on the disk, reads it back from there, and compares it with ORIGINAL. Adds
 * the size of that to the progress of JOBS. */
int wfs_read_back(const wfs_output *output, bool is_packed, wfs_source *original, wfs_jobs *jobs,
                  wfs_error *error);
