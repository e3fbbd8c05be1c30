/* The boxes into which a distributed checkpoint cuts a tensor. */
#pragma once

#include "format/manifest.h"

typedef struct wfs_box {
    uint64_t offsets[WFS_MAX_RANK];
    uint64_t sizes[WFS_MAX_RANK];
} wfs_box;

/* SUM, which starts from 0, with the signature of BOX added. The boxes that fill a whole, and no
 * others, have signatures that add up to its own. */
uint64_t wfs_box_sign(uint64_t sum, const wfs_box *box, size_t rank);
/* Gives PART the place of BOX in WHOLE, whose elements have UNIT bytes. False if it is cut along
 * too many dimensions, or memory runs out. */
bool wfs_box_place(wfs_pool *pool, const wfs_box *whole, const wfs_box *box, size_t rank,
                   uint64_t unit, wfs_data *part);
