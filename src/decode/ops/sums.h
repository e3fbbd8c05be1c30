/* What the operations that add up floats share. Their sums have a fixed order and are not fused
 * with the products, so they give the same bits on every processor. */
#pragma once

#include <math.h>

#include "decode/ops/narrow.h"
#include "decode/quant/blocks.h"

/* Which NaN a sum gives depends on the processor, and on the order of an instruction's operands. */
INLINE float with_one_nan(float value)
{
    return isnan(value) ? NAN : value;
}

/* COUNT NUMBERS of DTYPE as floats: in ROOM, unless they are floats already. */
static inline const wfs_float *as_floats(const uint8_t *numbers, wfs_dtype dtype, size_t count,
                                         float *room)
{
    if (dtype == WFS_DTYPE_F32)
        return (const wfs_float *)numbers;
    wfs_widener_for(dtype)(numbers, room, count);
    return room;
}
