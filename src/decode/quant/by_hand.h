/* The busiest conversions, by hand: no compiler finds the instructions for F16, or packs with
 * saturation. Each does as many elements as fill its vectors, and returns that number. */
#pragma once

#include "decode/quant/blocks.h"

#if defined(__x86_64__)
#include "decode/quant/avx2.h"
#elif defined(__aarch64__)
#include "decode/quant/neon.h"
#else
#define narrow_to_e4m3(...) 0
#define widen_halves(...) 0
#define widen_e4m3(...) 0
#define narrow_to_halves(...) 0
#define narrow_to_bf16(...) 0
#endif
