/* Conversions to float32: of narrow floats, and of ggml's quantised blocks.
 *
 * Each is written once, as loops that the compiler vectorises, and is compiled twice: for the
 * baseline of the architecture, and for AVX2 or NEON with the help of by_hand.h. On x86-64 the
 * processor decides which runs. */
#pragma once

#include "decode/dtype.h"
#include "decode/quant/floats.h"

/* Converts COUNT elements, or blocks. */
typedef void (*wfs_widener)(const uint8_t *restrict from, wfs_float *restrict to, size_t count);

bool wfs_dtype_widens(wfs_dtype dtype);
/* The fastest that this processor runs, or NULL if DTYPE has none. */
wfs_widener wfs_widener_for(wfs_dtype dtype);
/* The one that every processor runs. */
wfs_widener wfs_widener_baseline(wfs_dtype dtype);
