#include "ctl/numeric/overflow.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "decode/ops/narrow.h"

/* One range of a layout that a cast makes. */
typedef struct cast {
    wfs_inputs inputs;
    wfs_operand result;
    wfs_dtype dtype; /* of the result */
    size_t unit;
    wfs_operand origin; /* the same elements before any cast, as float32 or float64 */
    wfs_dtype origin_dtype;
} cast;

static bool is_narrowed(const wfs_decoder *decoder)
{
    return wfs_decoder_narrows(decoder) && decoder->dtype != WFS_DTYPE_F32;
}

static bool describe(cast *c, const wfs_layout *layout, const wfs_range *range)
{
    if (range->decoder == WFS_PLAIN)
        return false;
    const wfs_decoder *decoder = &layout->decoders[range->decoder];
    if (decoder->kind != WFS_OP_CAST && !is_narrowed(decoder))
        return false;
    c->inputs = wfs_layout_inputs(layout);
    c->origin = c->result = (wfs_operand){*decoder, range->source};
    c->dtype = wfs_decoder_widens(decoder) ? WFS_DTYPE_F32 : decoder->dtype;
    c->unit = wfs_dtype_describe(c->dtype)->block_bytes;
    wfs_decoder *origin = &c->origin.decoder;
    while (origin->kind == WFS_OP_CAST) {
        c->origin_dtype = origin->operation.cast.from;
        c->origin = layout->operands[origin->operation.first_operand];
    }
    if (is_narrowed(origin)) {
        c->origin_dtype = WFS_DTYPE_F32;
        origin->stages &= ~WFS_STAGE_WIDEN;
        wfs_decoder_set_result(origin, WFS_DTYPE_F32); /* which it gave before it was narrowed */
    }
    return true;
}

/* COUNT is at most WFS_STRETCH. This runs on all that is cast, so it is kept to vector code. */
static bool are_finite(wfs_dtype dtype, const uint8_t *elements, size_t count)
{
    int flaws = 0;
    for (size_t i = 0; dtype == WFS_DTYPE_F64 && i < count; i++) {
        double number;
        memcpy(&number, elements + i * sizeof(number), sizeof(number));
        flaws |= !isfinite(number);
    }
    if (dtype == WFS_DTYPE_F64)
        return !flaws;
    _Alignas(64) float floats[WFS_STRETCH];
    if (dtype == WFS_DTYPE_F32)
        memcpy(floats, elements, count * sizeof(float));
    else
        wfs_widener_for(dtype)(elements, floats, count);
    memset(floats + count, 0, (WFS_STRETCH - count) * sizeof(float));
    for (size_t i = 0; i < WFS_STRETCH; i++)
        flaws |= !isfinite(floats[i]);
    return !flaws;
}

/* Of COUNT elements from number FIRST on. The offset that it finds counts from the first. */
static int compare(const cast *c, uint64_t first, size_t count, wfs_overflow *found,
                   wfs_error *error)
{
    uint8_t results[WFS_STRETCH * sizeof(double)];
    union {
        float floats[WFS_STRETCH];
        double doubles[WFS_STRETCH];
    } origins;
    size_t unit = wfs_dtype_describe(c->origin_dtype)->block_bytes;
    WFS_TRY(
        wfs_operand_read(&c->result, &c->inputs, first * c->unit, results, count * c->unit, error));
    WFS_TRY(wfs_operand_read(&c->origin, &c->inputs, first * unit, &origins, count * unit, error));
    for (size_t i = 0; i < count; i++) {
        double value = c->origin_dtype == WFS_DTYPE_F64 ? origins.doubles[i] : origins.floats[i];
        if (isfinite(value) && !are_finite(c->dtype, results + i * c->unit, 1)) {
            *found = (wfs_overflow){i * c->unit, value};
            break;
        }
    }
    return 0;
}

int wfs_overflow_find(const wfs_layout *layout, uint64_t offset, const void *bytes, size_t length,
                      wfs_overflow *found, wfs_error *error)
{
    uint64_t end = offset + length;
    found->offset = WFS_NO_OVERFLOW;
    for (size_t i = wfs_layout_seek(layout, offset);
         i < layout->range_count && layout->ranges[i].offset < end; i++) {
        const wfs_range *range = &layout->ranges[i];
        cast c;
        if (!describe(&c, layout, range))
            continue;
        uint64_t last = wfs_min(end, range->offset + range->length);
        uint64_t at = range->offset + wfs_round_up(wfs_sub_sat(offset, range->offset), c.unit);
        for (size_t count; at < last; at += count * c.unit) {
            count = wfs_min(wfs_divide_up(last - at, c.unit), WFS_STRETCH);
            bool is_cut = at + count * c.unit > end;
            if (!is_cut && are_finite(c.dtype, (const uint8_t *)bytes + (at - offset), count))
                continue;
            WFS_TRY(compare(&c, (range->from + at - range->offset) / c.unit, count, found, error));
            if (found->offset != WFS_NO_OVERFLOW) {
                found->offset += at;
                return 0;
            }
        }
    }
    return 0;
}
