/* The files that already bear the name of a checkpoint that is to be written: as one file, as
 * shards of any count, or as an index. Any that stayed beside the new ones might be loaded in their
 * place. */
#pragma once

#include "ctl/write/audience.h"
#include "ctl/write/outputs.h"
#include "format/manifest.h"

/* Borrows all that it points to. */
typedef struct wfs_succession {
    const char *path; /* of the checkpoint, whether or not a file will have that */
    const char *directory;
    char *const *files; /* the new paths, which differ from that only in their last name */
    size_t count;
    const wfs_manifest *input;
} wfs_succession;

/* Fails unless all may be replaced. Has OUTPUTS remove those whose names no new file takes, and
 * narrows AUDIENCE to those who can read them all. */
int wfs_predecessors_settle(const wfs_succession *succession, wfs_outputs *outputs,
                            wfs_audience *audience, wfs_error *error);
