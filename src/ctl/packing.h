/* Writes one safetensors file as a packed one. */
#pragma once

#include "ctl/jobs.h"
#include "ctl/outputs.h"
#include "format/manifest.h"

/* MANIFEST is that of the one file. Adds twice its size to the progress of JOBS: once the result is
 * on the disk, it is read back from there and compared. */
int wfs_pack_file(const wfs_manifest *manifest, const wfs_output *output, wfs_jobs *jobs,
                  wfs_error *error);
