/* Rounds floats to another dtype, once.
 *
 * An operand of narrow floats is read as it is stored, and widened a stretch at a time, so that its
 * float32 never leave the L1 cache. */
#include "base/cleanup.h"
#include "base/size.h"
#include "decode/ops/narrow.h"
#include "decode/ops/operation.h"

/* Stays in the L2 cache between the read and the conversion. */
#define BATCH (96 * WFS_KIB)

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    const wfs_computed *operation = &decoder->operation;
    wfs_dtype from = operation->cast.from;
    if (operation->operand_count != 1 || !wfs_narrower_for(decoder->dtype))
        return false;
    if (from != WFS_DTYPE_F32 && from != WFS_DTYPE_F64)
        return false;
    return operation->size / decoder->unit <=
           operands->size / wfs_dtype_describe(from)->block_bytes;
}

/* COUNT NUMBERS are of the dtype FROM. Doubles are overwritten. */
static void convert(uint8_t *numbers, wfs_dtype from, size_t count, const wfs_decoder *decoder,
                    uint8_t *to)
{
    wfs_widener widen = wfs_widener_for(from);
    wfs_narrower narrow = wfs_narrower_for(decoder->dtype);
    if (from == WFS_DTYPE_F64)
        wfs_doubles_shorten(numbers, count, decoder->dtype == WFS_DTYPE_F32);
    if (!widen) {
        narrow((const wfs_float *)numbers, to, count);
        return;
    }
    size_t unit = wfs_dtype_describe(from)->block_bytes;
    _Alignas(64) float floats[WFS_STRETCH];
    for (size_t at = 0; at < count; at += WFS_STRETCH) {
        size_t n = wfs_min(count - at, WFS_STRETCH);
        widen(numbers + at * unit, floats, n);
        narrow(floats, to + at * decoder->unit, n);
    }
}

static int cast(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset, void *to,
                size_t length, wfs_error *error)
{
    wfs_operand operand = operands->items[0];
    wfs_dtype from = decoder->operation.cast.from;
    if (from == WFS_DTYPE_F32)
        from = wfs_operand_defer_widening(&operand);
    size_t unit = wfs_dtype_describe(from)->block_bytes;
    uint64_t first = offset / decoder->unit;
    size_t count = length / decoder->unit;
    size_t batch = wfs_min(count, BATCH / unit);
    WFS_AUTOFREE uint8_t *numbers = malloc(batch * unit);
    if (!numbers)
        return wfs_fail_memory(error);
    for (size_t done = 0; done < count; done += batch) {
        size_t n = wfs_min(count - done, batch);
        WFS_TRY(operands->read(&operand, operands->inputs, (first + done) * unit, numbers, n * unit,
                               error));
        convert(numbers, from, n, decoder, (uint8_t *)to + done * decoder->unit);
    }
    return 0;
}

const wfs_operation_rules wfs_cast_rules = {is_sound, cast, .is_elementwise = true,
                                            .max_operands = 1};
