/* What wfs_copy_from_mapping declines unseen, for a caller that need not even load it then. */
#pragma once

/* Bytes. For fewer, finding out what the source is takes a good part of the driver's own time. */
#define WFS_MIN_POINTER_COPY (1 << 20)
#define WFS_TOO_SHORT "each was under 1 MiB"
