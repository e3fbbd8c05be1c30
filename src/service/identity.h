/* What decides a layout's bytes: its ranges and decoders, and the version of each source.
 *
 * It is kept whole rather than hashed, since a collision would hand out another model. */
#pragma once

#include "base/text.h"
#include "core/layout.h"

/* Zero may be cleared. */
typedef struct wfs_identity {
    wfs_text key;
    /* Of the sources' times of birth, which tell a new file from a deleted one whose inode, size
     * and mtime it has. A copy keeps no source open, so an inode can come round again. 0 if
     * one is unknown, which on a network file system it may be only at times. */
    uint64_t births;
} wfs_identity;

/* Without WITH_BIRTHS, it touches no file. */
int wfs_identity_of(wfs_identity *identity, const wfs_layout *layout, bool with_births,
                    wfs_error *error);
void wfs_identity_clear(wfs_identity *identity);
bool wfs_identity_equal(const wfs_identity *a, const wfs_identity *b);
