/* Making room on a device for a new resident copy. The table's lock is held. */
#pragma once

#include "backend/resident.h"
#include "core/text.h"

/* Evicts idle copies, least recently used first, until COPY fits, and charges for it. If it cannot
 * fit, evicts nothing and fails with ENOMEM; with EAGAIN if it would fit but for pinned pages and
 * MAY_UNPIN says that the caller can do something about those. */
int wfs_admit(wfs_residents *table, const wfs_copy *copy, const wfs_memory *memory, bool may_unpin,
              wfs_error *error);
/* Says who keeps COPY from being evicted. */
void wfs_describe_holders(wfs_text *out, const wfs_copy *copy);
