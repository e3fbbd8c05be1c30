/* What to fetch ahead of a reader that goes through a file, or a checkpoint's tensors, in order.
 *
 * The daemon hears nothing of pages that are there already. So a page is left out every few MiB,
 * and at the end of a file, and the reader's request for it says how far it has come. A remote
 * source waits for the network rather than for pages, and gets announce.h instead. */
#pragma once

#include "fs/tree/handle.h"

/* FLAGS are those of open(2). */
void wfs_ahead_opened(wfs_handle *handle, int flags);
void wfs_ahead_reading(wfs_handle *handle, uint64_t offset, uint64_t size);
