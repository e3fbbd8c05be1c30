/* A box keeps the order of its bytes in the whole. So those that fall in a window of the whole
 * follow one another in the box, and take one read. */
#include "decode/ops/assemble.h"

#include <string.h>

#include "base/size.h"

/* Stays in the L2 cache between the read and the scattering. */
#define BATCH (256 * WFS_KIB)

bool wfs_place_is_sound(const wfs_operand *operand, uint64_t size)
{
    const wfs_strides *place = &operand->place;
    if (!place->rank || place->rank > WFS_MAX_STRIDED_RANK || place->steps[place->rank - 1] != 1)
        return false;
    uint64_t bytes = 1;
    uint64_t span = 1;
    for (size_t i = place->rank; i-- > 0;) {
        uint64_t reach;
        if (!place->counts[i] || place->steps[i] < span ||
            __builtin_mul_overflow(place->counts[i] - 1, place->steps[i], &reach) ||
            __builtin_add_overflow(span, reach, &span))
            return false;
        bytes *= place->counts[i];
    }
    return bytes == operand->size && wfs_within(operand->at, span, size);
}

/* How many of the operand's bytes lie before OFFSET in the whole. */
static uint64_t count_before(const wfs_operand *operand, uint64_t offset)
{
    const wfs_strides *place = &operand->place;
    uint64_t left = wfs_sub_sat(offset, operand->at);
    uint64_t count = 0;
    uint64_t inner = operand->size;
    for (size_t i = 0; i < place->rank; i++) {
        if (left / place->steps[i] >= place->counts[i])
            return count + inner;
        inner /= place->counts[i];
        count += left / place->steps[i] * inner;
        left %= place->steps[i];
    }
    return count;
}

/* Where the operand's byte number INDEX lies in the whole. */
static uint64_t place_of(const wfs_operand *operand, uint64_t index)
{
    uint64_t at = operand->at;
    for (size_t i = operand->place.rank; i-- > 0; index /= operand->place.counts[i])
        at += index % operand->place.counts[i] * operand->place.steps[i];
    return at;
}

int wfs_assemble_read(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t offset,
                      void *to, size_t length, wfs_error *error)
{
    WFS_AUTOFREE char *batch = malloc(wfs_min(length, BATCH));
    if (!batch)
        return wfs_fail_memory(error);
    memset(to, 0, length);
    for (size_t i = 0; i < decoder->operand_count; i++) {
        const wfs_operand *operand = &inputs->operands[decoder->first_operand + i];
        uint64_t row = operand->place.counts[operand->place.rank - 1];
        uint64_t end = count_before(operand, offset + length);
        for (uint64_t first = count_before(operand, offset); first < end; first += BATCH) {
            size_t count = wfs_min(end - first, BATCH);
            WFS_TRY(wfs_operand_read(operand, inputs, first, batch, count, error));
            for (size_t done = 0, n; done < count; done += n) {
                n = wfs_min(row - (first + done) % row, count - done);
                memcpy((char *)to + (place_of(operand, first + done) - offset), batch + done, n);
            }
        }
    }
    return 0;
}
