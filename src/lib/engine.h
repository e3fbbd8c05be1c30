/* The engine of <weightfs/checkpoint.h>: settings, and a back end for each GPU that it has used. */
#pragma once

#include "backend/devices.h"
#include "lib/extents.h"

struct wfs_engine {
    wfs_refs refs;
    wfs_devices devices;
    /* Addresses at which a mount's files were last seen mapped. Only a hint. */
    struct {
        _Atomic uint64_t start;
        _Atomic uint64_t end;
    } mounted[16];
    atomic_size_t mounted_count;
    /* Hashes of recent copies that were declined as the program's own bytes. */
    _Atomic uint64_t declined[64];
    wfs_extents extents;
};

WFS_DEFINE_AUTOPTR(wfs_engine, wfs_engine_unref)

wfs_engine *wfs_engine_ref(wfs_engine *engine);

/* Reads "cpu", "cuda" or "cuda:N" without asking the driver. ORDINAL is -1 for "cpu". */
int wfs_device_ordinal(const char *text, int *ordinal, wfs_error *error);
/* The device that TEXT names in this process. */
int wfs_device_parse(const char *text, wfs_device *device, wfs_error *error);
