/* An open checkpoint of <weightfs/checkpoint.h>. */
#pragma once

#include "format/partial.h"
#include "lib/engine.h"
#include "lib/locate/location.h"

struct wfs_checkpoint {
    wfs_engine *engine;
    wfs_location location;
    wfs_manifest *manifest;
    pthread_mutex_t lock; /* guards the rest, and the snapshot that DESCRIBE keeps */
    bool has_looked;      /* for the files behind a mount */
    bool reads_source;    /* `readable` is of those */
    wfs_manifest *readable;
};

WFS_DEFINE_AUTOPTR(wfs_checkpoint, wfs_checkpoint_close)

/* Takes over the contents of LOCATION. */
wfs_checkpoint *wfs_checkpoint_at(wfs_engine *engine, wfs_location *location, wfs_error *error);

/* The same tensors, with sources that this process can read: the checkpoint's files if it can reach
 * them, else the mount's tensor files. Owned by the checkpoint. */
const wfs_manifest *wfs_checkpoint_readable(wfs_checkpoint *checkpoint, wfs_error *error);
