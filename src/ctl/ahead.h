/* Telling remote files which of their bytes a command is about to read, so that they are fetched
 * together. For local files all of this does nothing.
 *
 * The bytes are gathered in a layout that is never read. It holds the files, so they go on being
 * fetched until it is cleared. */
#pragma once

#include "format/manifest.h"

/* What is read side by side is announced in turns of about this much. */
#define WFS_TURN (16 * WFS_MIB)

/* Appends LENGTH bytes from OFFSET in STORED. */
int wfs_ahead_add(wfs_layout *ahead, const wfs_manifest *manifest,
                  const wfs_manifest_tensor *stored, uint64_t offset, uint64_t length,
                  wfs_error *error);
/* Holds the files of any LAYOUT, and announces all of it. */
int wfs_ahead_start(wfs_layout *layout, wfs_error *error);
