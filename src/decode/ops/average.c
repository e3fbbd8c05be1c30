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

INLINE void accumulate(float *restrict sums, const wfs_float *restrict terms, float weight,
                       size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] = with_one_nan(sums[i] + weight * terms[i]);
}

VECTOR_TARGET static void accumulate_in_vectors(float *restrict sums,
                                                const wfs_float *restrict terms, float weight,
                                                size_t count)
{
    accumulate(sums, terms, weight, count);
}

/* NUMBERS is room for COUNT floats. */
static int add_floats(const wfs_operands *operands, size_t which, uint64_t first, size_t count,
                      uint8_t *numbers, float *sums, wfs_error *error)
{
    wfs_operand operand = operands->items[which];
    wfs_dtype dtype = wfs_operand_defer_widening(&operand);
    size_t unit = wfs_dtype_describe(dtype)->block_bytes;
    WFS_TRY(operands->read(&operand, operands->inputs, first * unit, numbers, count * unit, error));
    _Alignas(64) float room[WFS_STRETCH];
    for (size_t at = 0; at < count; at += WFS_STRETCH) {
        size_t n = wfs_min(count - at, WFS_STRETCH);
        const wfs_float *terms = as_floats(numbers + at * unit, dtype, n, room);
        if (HAS_VECTOR_TARGET)
            accumulate_in_vectors(sums + at, terms, (float)operand.weight, n);
        else
            accumulate(sums + at, terms, (float)operand.weight, n);
    }
    return 0;
}

/* Each starts from -0, the one number that changes no other. ROOM has two floats an element. */
static int sum_floats(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t first,
                      size_t count, void *room, uint8_t *to, wfs_error *error)
{
    float *sums = room;
    for (size_t i = 0; i < count; i++)
        sums[i] = -0.0F;
    for (size_t i = 0; i < operands->count; i++)
        WFS_TRY(add_floats(operands, i, first, count, (uint8_t *)(sums + count), sums, error));
    wfs_narrower_for(decoder->dtype)(sums, to, count);
    return 0;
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
        else
            WFS_TRY(sum_floats(decoder, operands, first + done, n, room, results, error));
    }
    return 0;
}

const wfs_operation_rules wfs_average_rules = {is_sound, average, .is_elementwise = true,
                                               .max_operands = WFS_MAX_AVERAGED};
