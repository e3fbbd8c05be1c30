/* Conversions from float32 and float64 to a narrower float, with the bits that torch gives on
 * x86-64: to the nearest, ties to even. Only E4M3 saturates. */
#pragma once

#include "decode/widen.h"

/* Elements whose floats stay in the L1 cache from one conversion to the next. */
#define WFS_STRETCH 2048

typedef void (*wfs_narrower)(const wfs_float *restrict from, uint8_t *restrict to, size_t count);

/* From float32 to DTYPE, which may be F32 or F64 too; NULL if there is none. */
wfs_narrower wfs_narrower_for(wfs_dtype dtype);
wfs_narrower wfs_narrower_baseline(wfs_dtype dtype);
/* Rounds COUNT doubles in place to floats: to the nearest if those are final, or else so that
 * narrowing them gives what one rounding would have. */
void wfs_doubles_shorten(void *numbers, size_t count, bool is_final);
