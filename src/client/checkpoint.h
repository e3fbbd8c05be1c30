/* An open checkpoint of <weightfs/checkpoint.h>. */
#pragma once

#include "client/engine.h"
#include "client/locate/location.h"
#include "format/parse.h"

struct wfs_checkpoint {
    wfs_engine *engine;
    wfs_location location;
    wfs_manifest *manifest;
    atomic_bool daemon_declined; /* it cannot copy to our GPU memory, so it is not asked again */
    pthread_mutex_t lock;        /* guards `readable`, and the snapshot that DESCRIBE keeps */
    wfs_manifest *readable;
};

WFS_DEFINE_AUTOPTR(wfs_checkpoint, wfs_checkpoint_close)

/* Takes over the contents of LOCATION. */
wfs_checkpoint *wfs_checkpoint_at(wfs_engine *engine, wfs_location *location, wfs_error *error);

static inline bool wfs_checkpoint_is_mounted(const wfs_checkpoint *checkpoint)
{
    return checkpoint->location.fd >= 0;
}

/* The same tensors, with sources that this process can read: the checkpoint's files if it can reach
 * them, else the mount's tensor files. Owned by the checkpoint. */
const wfs_manifest *wfs_checkpoint_readable(wfs_checkpoint *checkpoint, wfs_error *error);
