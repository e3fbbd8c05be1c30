/* Conversions to float32: of narrow floats, and of ggml's quantised blocks.
 *
 * Each is written once, as loops that the compiler vectorises, and is compiled twice: for the
 * baseline of the architecture and, on x86-64, for AVX2. The processor decides which runs. */
#pragma once

#include "decode/dtype.h"

/* A read may start at any byte of the output, which puts the floats after it at any address. */
typedef float wfs_float __attribute__((aligned(1), may_alias));

/* Those of E2M1. */
extern const float wfs_fp4_values[16];

/* Converts COUNT elements, or blocks. */
typedef void (*wfs_widener)(const uint8_t *restrict from, wfs_float *restrict to, size_t count);

/* The fastest that this processor runs, or NULL if DTYPE has none. */
wfs_widener wfs_widener_for(wfs_dtype dtype);
/* The one that every processor runs. */
wfs_widener wfs_widener_baseline(wfs_dtype dtype);
