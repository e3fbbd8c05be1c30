/* The weighted sum of the operands, from the first to the last, rounded once at the end. */
#include "base/cleanup.h"
#include "base/size.h"
#include "decode/ops/operation.h"
#include "decode/ops/sums.h"

/* Elements whose sums stay in the L2 cache while each operand passes through it. */
#define BATCH 32768

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    size_t unit = decoder->dtype == WFS_DTYPE_F64 ? sizeof(double) : sizeof(float);
    for (size_t i = 0; i < decoder->operation.operand_count; i++)
        if (operands[i].size / unit < decoder->operation.size / decoder->unit)
            return false;
    return wfs_narrower_for(decoder->dtype) != NULL;
}

/* BF16 is most of what is averaged, and is widened on the way, which saves a pass. */
INLINE void accumulate(float *restrict sums, const uint8_t *restrict numbers, wfs_dtype dtype,
                       float weight, size_t count)
{
    if (dtype == WFS_DTYPE_BF16) {
        for (size_t i = 0; i < count; i++) {
            uint16_t top;
            memcpy(&top, numbers + i * sizeof(top), sizeof(top));
            sums[i] += weight * from_bits((uint32_t)top << 16);
        }
        return;
    }
    _Alignas(64) float room[WFS_STRETCH];
    const wfs_float *terms = as_floats(numbers, dtype, count, room);
    for (size_t i = 0; i < count; i++)
        sums[i] += weight * terms[i];
}

/* Each sum starts from -0, the one number that changes no other. ROOM has two floats an element. */
INLINE int sum_floats(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t first,
                      size_t count, void *room, uint8_t *to, wfs_error *error)
{
    float *sums = room;
    uint8_t *numbers = (uint8_t *)(sums + count);
    for (size_t i = 0; i < count; i++)
        sums[i] = -0.0F;
    for (size_t i = 0; i < operands->count; i++) {
        wfs_operand operand = operands->items[i];
        wfs_dtype dtype = wfs_operand_defer_widening(&operand);
        size_t unit = wfs_dtype_describe(dtype)->block_bytes;
        WFS_TRY(
            operands->read(&operand, operands->inputs, first * unit, numbers, count * unit, error));
        for (size_t at = 0; at < count; at += WFS_STRETCH)
            accumulate(sums + at, numbers + at * unit, dtype, (float)operand.weight,
                       wfs_min(count - at, WFS_STRETCH));
    }
    for (size_t i = 0; i < count; i++)
        sums[i] = with_one_nan(sums[i]);
    wfs_narrower_for(decoder->dtype)(sums, to, count);
    return 0;
}

VECTOR_TARGET static int sum_in_vectors(const wfs_decoder *decoder, const wfs_operands *operands,
                                        uint64_t first, size_t count, void *room, uint8_t *to,
                                        wfs_error *error)
{
    return sum_floats(decoder, operands, first, count, room, to, error);
}

static int sum_doubles(const wfs_operands *operands, uint64_t first, size_t count, double *terms,
                       uint8_t *to, wfs_error *error)
{
    for (size_t i = 0; i < operands->count; i++) {
        const wfs_operand *operand = &operands->items[i];
        WFS_TRY(operands->read(operand, operands->inputs, first * sizeof(double), terms,
                               count * sizeof(double), error));
        for (size_t j = 0; j < count; j++) {
            double sum = -0.0;
            if (i)
                memcpy(&sum, to + j * sizeof(sum), sizeof(sum));
            sum += operand->weight * terms[j];
            sum = isnan(sum) ? NAN : sum;
            memcpy(to + j * sizeof(sum), &sum, sizeof(sum));
        }
    }
    return 0;
}

static int average(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset,
                   void *to, size_t length, wfs_error *error)
{
    uint64_t first = offset / decoder->unit;
    size_t count = length / decoder->unit;
    WFS_AUTOFREE void *room = malloc(wfs_min(count, BATCH) * sizeof(double));
    if (!room)
        return wfs_fail_memory(error);
    for (size_t done = 0; done < count; done += BATCH) {
        size_t n = wfs_min(count - done, BATCH);
        uint8_t *results = (uint8_t *)to + done * decoder->unit;
        if (decoder->dtype == WFS_DTYPE_F64)
            WFS_TRY(sum_doubles(operands, first + done, n, room, results, error));
        else if (HAS_VECTOR_TARGET)
            WFS_TRY(sum_in_vectors(decoder, operands, first + done, n, room, results, error));
        else
            WFS_TRY(sum_floats(decoder, operands, first + done, n, room, results, error));
    }
    return 0;
}

const wfs_operation_rules wfs_average_rules = {is_sound, average, .is_elementwise = true,
                                               .max_operands = WFS_MAX_AVERAGED};
