/* Puts a tensor together from the boxes that it was cut into, which may lie in several files.
 * Bytes that no box gives are zeros.
 *
 * A box keeps the order of its bytes in the whole. So those that fall in a window of the whole
 * follow one another in the box, and take one read. */
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "decode/ops/operation.h"

/* Stays in the L2 cache between the read and the scattering. */
#define BATCH (256 * WFS_KIB)

/* Whether OPERAND's place is a box, of as many bytes as it has, inside a whole of SIZE. */
static bool has_sound_place(const wfs_operand *operand, uint64_t size)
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

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    for (size_t i = 0; i < decoder->operation.operand_count; i++)
        if (wfs_decoder_has_operands(&operands[i].decoder) ||
            !has_sound_place(&operands[i], decoder->operation.size))
            return false;
    return true;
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

static int assemble(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset,
                    void *to, size_t length, wfs_error *error)
{
    WFS_AUTOFREE char *batch = malloc(wfs_min(length, BATCH));
    if (!batch)
        return wfs_fail_memory(error);
    memset(to, 0, length);
    for (size_t i = 0; i < operands->count; i++) {
        const wfs_operand *operand = &operands->items[i];
        uint64_t row = operand->place.counts[operand->place.rank - 1];
        uint64_t end = count_before(operand, offset + length);
        for (uint64_t first = count_before(operand, offset); first < end; first += BATCH) {
            size_t count = wfs_min(end - first, BATCH);
            WFS_TRY(operands->read(operand, operands->inputs, first, batch, count, error));
            for (size_t done = 0, n; done < count; done += n) {
                n = wfs_min(row - (first + done) % row, count - done);
                memcpy((char *)to + (place_of(operand, first + done) - offset), batch + done, n);
            }
        }
    }
    return 0;
}

const wfs_operation_rules wfs_assemble_rules = {is_sound, assemble};
