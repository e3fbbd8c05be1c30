/* A packed file whose blocks may be changes to the tensors of another checkpoint, its base.
 *
 * Its original is cut into segments, one for each tensor, and each starts a new block. So a block
 * needs one tensor of the base, at the same offset. Such a block holds a tag of those bytes, which
 * is verified whenever they are used. weightfs(5) specifies it all. */
#pragma once

#include "base/text.h"
#include "decode/packed/packed.h"

/* Beside the differences of a directory, and says where their base is. */
#define WFS_BASE_FILE "weightfs-base.txt"

/* A packed block has at least three bits of each byte, so it is more than a third of them. */
#define WFS_LEAST_SHARE 3

typedef struct wfs_segment {
    uint64_t start; /* in the original */
    uint64_t size;
    uint64_t first_block;
    bool uses_base;
} wfs_segment;

/* Owns its segments. Zero has none, and stands for a file that is no difference. */
typedef struct wfs_difference {
    wfs_segment *segments;
    size_t count;
    uint64_t size; /* of the original */
    uint64_t blocks;
    uint64_t salt;
    uint64_t table; /* where the file has the offsets of its blocks */
} wfs_difference;

void wfs_difference_clear(wfs_difference *difference);
/* Appends a segment, unless SIZE is 0. */
int wfs_difference_add(wfs_difference *difference, uint64_t size, bool uses_base, wfs_error *error);
/* Appends to OUT all that a new file with HEAD has before its table, and sets the last members. */
void wfs_difference_start(wfs_difference *difference, const wfs_packed_head *head, wfs_text *out);
/* Leaves DIFFERENCE zero unless SOURCE has the sound head of one. */
int wfs_difference_open(wfs_source *source, wfs_difference *difference, wfs_error *error);
/* Opens a packed file of either kind. START is its first segment, or all of its original. */
int wfs_packed_open_any(wfs_source *source, wfs_difference *difference, wfs_extent *start,
                        wfs_error *error);
/* Fails if SOURCE does not end where its table says. */
int wfs_difference_check_length(wfs_source *source, const wfs_difference *difference,
                                wfs_error *error);
/* A segment has the form of a whole packed file, as long as no block of it uses the base. */
wfs_extent wfs_segment_extent(const wfs_difference *difference, const wfs_segment *segment);

/* The XXH3 of LENGTH BYTES, which guards against accidents alone. */
uint64_t wfs_block_tag(const uint8_t *bytes, size_t length);

/* Whether a block of a possible size holds changes to the base. */
bool wfs_block_is_changes(const uint8_t *block);
/* Makes the smallest block for LENGTH BYTES, whose elements have WIDTH: changes to BASE, or what
 * wfs_block_pack makes. Returns its size. SPARE is room for another block. */
size_t wfs_block_pack_against(const uint8_t *bytes, const uint8_t *base, size_t length,
                              size_t width, wfs_block_kind kind, uint64_t seed, uint8_t *block,
                              uint8_t *spare);
/* As wfs_block_check, for a block of changes. */
const char *wfs_changes_check(const uint8_t *block, size_t size, uint64_t seed, size_t length);
/* Makes those of a block that has been checked to LENGTH BYTES of the base. False, with nothing
 * changed, if they are not the bytes that it was made against. */
bool wfs_changes_apply(const uint8_t *block, uint8_t *bytes, size_t length);
