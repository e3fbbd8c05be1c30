/* The thread that touches no source, and so can always act: it lets go of callers whose source
 * stalls, and ends the daemon if that cannot end by itself. */
#pragma once

#include "fs/state.h"

int wfs_watchdog_start(wfs_mount *mount, wfs_error *error);
/* The last step of ending. */
void wfs_watchdog_stop(wfs_mount *mount);
