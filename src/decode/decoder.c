#include "decode/decoder.h"

#include <assert.h>
#include <string.h>

#include "base/size.h"
#include "decode/extent.h"
#include "decode/gather.h"
#include "decode/ops/assemble.h"
#include "decode/ops/narrow.h"
#include "decode/ops/scale.h"
#include "decode/words.h"

/* Stored bytes decoded at a time: they stay in the L2 cache between the read and the conversion. */
#define BATCH (96 * WFS_KIB)

wfs_decoder wfs_decoder_new(wfs_extent extent, wfs_dtype dtype)
{
    return (wfs_decoder){
        .extent = extent, .unit = wfs_dtype_describe(dtype)->block_bytes, .dtype = (uint16_t)dtype};
}

static bool changes_values(const wfs_decoder *decoder)
{
    return decoder->word || decoder->conjugate || decoder->negate || decoder->widen ||
           decoder->operation > WFS_OP_ASSEMBLE;
}

static bool has_stages(const wfs_decoder *decoder)
{
    return decoder->operation || decoder->strides.rank || changes_values(decoder);
}

bool wfs_decoder_is_plain(const wfs_decoder *decoder)
{
    return wfs_extent_is_plain(&decoder->extent) && !has_stages(decoder);
}

bool wfs_decoder_only_unpacks(const wfs_decoder *decoder)
{
    return decoder->extent.coding.encoding == WFS_ENCODING_PACKED && !has_stages(decoder);
}

uint64_t wfs_decoder_original_offset(const wfs_decoder *decoder)
{
    assert(wfs_decoder_only_unpacks(decoder));
    return decoder->extent.coding.offset + decoder->start;
}

uint64_t wfs_decoder_original_size(const wfs_decoder *decoder)
{
    assert(wfs_decoder_only_unpacks(decoder));
    return decoder->extent.coding.outer_size;
}

bool wfs_strides_merge(wfs_strides *merged, const uint64_t *shape, const uint64_t *strides,
                       size_t rank)
{
    *merged = (wfs_strides){0};
    for (size_t i = 0; i < rank; i++)
        if (shape[i] == 0)
            rank = 0;
    for (size_t i = 0; i < rank; i++) {
        if (shape[i] == 1)
            continue;
        uint64_t whole;
        if (merged->rank && !__builtin_mul_overflow(shape[i], strides[i], &whole) &&
            merged->steps[merged->rank - 1] == whole)
            merged->counts[merged->rank - 1] *= shape[i];
        else if (merged->rank == WFS_MAX_STRIDED_RANK)
            return false;
        else
            merged->counts[merged->rank++] = shape[i];
        merged->steps[merged->rank - 1] = strides[i];
    }
    return true;
}

bool wfs_decoder_set_strides(wfs_decoder *decoder, const uint64_t *shape, const uint64_t *strides,
                             size_t rank)
{
    wfs_strides merged;
    if (!wfs_strides_merge(&merged, shape, strides, rank))
        return false;
    decoder->strides = merged.rank == 1 && merged.steps[0] == 1 ? (wfs_strides){0} : merged;
    return true;
}

static bool has_sound_elements(const wfs_decoder *decoder)
{
    if (decoder->dtype >= WFS_DTYPE_COUNT || !decoder->unit)
        return false;
    const wfs_dtype_info *info = wfs_dtype_describe(decoder->dtype);
    return (decoder->dtype == WFS_DTYPE_UNKNOWN || decoder->unit == info->block_bytes) &&
           (!decoder->widen || wfs_dtype_widens(decoder->dtype)) &&
           (!decoder->word || decoder->unit % decoder->word == 0);
}

/* Sets SIZE to the bytes that there are before any widening. */
static bool has_sound_strides(const wfs_decoder *decoder, uint64_t *size)
{
    const wfs_strides *strides = &decoder->strides;
    if (strides->rank > WFS_MAX_STRIDED_RANK || decoder->start > decoder->extent.size)
        return false;
    uint64_t room = *size = decoder->extent.size - decoder->start;
    uint64_t elements = room / decoder->unit;
    if (!strides->rank)
        return true;
    *size = decoder->unit;
    for (size_t i = 0; i < strides->rank; i++) {
        uint64_t span;
        if (!strides->counts[i] || __builtin_mul_overflow(*size, strides->counts[i], size) ||
            __builtin_mul_overflow(strides->counts[i] - 1, strides->steps[i], &span) ||
            span >= elements)
            return false;
        elements -= span;
    }
    return *size <= INT64_MAX;
}

/* Also ends a cycle, and keeps the work for a byte in proportion to the count of operands. */
static bool is_shallow(const wfs_decoder *decoder, const wfs_inputs *inputs, size_t depth,
                       bool is_scaled)
{
    if (!decoder->operation)
        return true;
    bool scales = decoder->operation == WFS_OP_SCALE;
    if (depth == WFS_MAX_OPERATIONS || (scales && is_scaled) ||
        !wfs_within(decoder->first_operand, decoder->operand_count, inputs->operand_count))
        return false;
    if (decoder->operation == WFS_OP_ASSEMBLE)
        return true;
    if (decoder->operand_count > (scales ? WFS_MAX_SCALE_OPERANDS : 1))
        return false;
    for (size_t i = 0; i < decoder->operand_count; i++)
        if (!is_shallow(&inputs->operands[decoder->first_operand + i].decoder, inputs, depth + 1,
                        is_scaled || scales))
            return false;
    return true;
}

static size_t cast_from(const wfs_decoder *decoder)
{
    return decoder->operation == WFS_OP_CAST_DOUBLES ? sizeof(double) : sizeof(float);
}

static bool has_sound_operands(const wfs_decoder *decoder, const wfs_inputs *inputs)
{
    if (decoder->operation > WFS_OP_SCALE || decoder->start || decoder->strides.rank ||
        decoder->extent.size > INT64_MAX || !is_shallow(decoder, inputs, 0, false))
        return false;
    if (decoder->operation != WFS_OP_ASSEMBLE && decoder->extent.size % decoder->unit)
        return false;
    if (decoder->operation == WFS_OP_SCALE)
        return wfs_scaling_is_sound(decoder);
    if (decoder->operation != WFS_OP_ASSEMBLE)
        return decoder->operand_count == 1 && wfs_narrower_for(decoder->dtype) &&
               decoder->extent.size / decoder->unit <=
                   inputs->operands[decoder->first_operand].size / cast_from(decoder);
    for (size_t i = 0; i < decoder->operand_count; i++) {
        const wfs_operand *operand = &inputs->operands[decoder->first_operand + i];
        if (operand->decoder.operation || !wfs_place_is_sound(operand, decoder->extent.size))
            return false;
    }
    return true;
}

bool wfs_operands_are_sound(const wfs_inputs *inputs)
{
    for (size_t i = 0; i < inputs->operand_count; i++) {
        const wfs_operand *operand = &inputs->operands[i];
        if (!wfs_decoder_is_sound(&operand->decoder, inputs, operand->source, 0, operand->size))
            return false;
    }
    return true;
}

bool wfs_decoder_is_sound(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t source,
                          uint64_t from, uint64_t length)
{
    const wfs_extent *extent = &decoder->extent;
    uint64_t size;
    if (source >= inputs->source_count || !has_sound_elements(decoder) ||
        !(decoder->operation
              ? has_sound_operands(decoder, inputs)
              : wfs_extent_is_sound(extent, wfs_source_size(inputs->sources[source]))) ||
        !has_sound_strides(decoder, &size))
        return false;
    uint64_t widened = wfs_dtype_describe(decoder->dtype)->block_elements * sizeof(float);
    if (decoder->widen && __builtin_mul_overflow(size / decoder->unit, widened, &size))
        return false;
    return decoder->unit <= extent->size && wfs_within(from, length, size);
}

typedef struct decoding {
    const wfs_decoder *decoder;
    const wfs_inputs *inputs;
    wfs_source *source;
    uint8_t *stored; /* room for a batch */
    uint8_t *edge;   /* room for one decoded unit, of which only a part is wanted */
} decoding;

wfs_dtype wfs_operand_defer_widening(wfs_operand *operand)
{
    wfs_decoder *decoder = &operand->decoder;
    if (!decoder->widen || wfs_dtype_describe(decoder->dtype)->block_elements > 1)
        return WFS_DTYPE_F32;
    decoder->widen = false;
    operand->size = operand->size / sizeof(float) * decoder->unit;
    return decoder->dtype;
}

static int read_cast(const decoding *d, uint64_t first, size_t count, uint8_t *to, wfs_error *error)
{
    const wfs_decoder *decoder = d->decoder;
    wfs_operand operand = d->inputs->operands[decoder->first_operand];
    wfs_dtype dtype =
        decoder->operation == WFS_OP_CAST ? wfs_operand_defer_widening(&operand) : WFS_DTYPE_F64;
    size_t unit = wfs_dtype_describe(dtype)->block_bytes;
    size_t batch = wfs_min(count, BATCH / unit);
    wfs_widener widen = wfs_widener_for(dtype);
    wfs_narrower narrow = wfs_narrower_for(decoder->dtype);
    _Alignas(64) float floats[WFS_STRETCH];
    WFS_AUTOFREE uint8_t *stored = malloc(batch * unit);
    if (!stored)
        return wfs_fail_memory(error);
    for (size_t n; count; first += n, count -= n, to += n * decoder->unit) {
        n = wfs_min(count, batch);
        WFS_TRY(wfs_operand_read(&operand, d->inputs, first * unit, stored, n * unit, error));
        if (dtype == WFS_DTYPE_F64)
            wfs_doubles_shorten(stored, n, decoder->dtype == WFS_DTYPE_F32);
        if (!widen)
            narrow((const wfs_float *)stored, to, n);
        for (size_t at = 0; widen && at < n; at += WFS_STRETCH) {
            widen(stored + at * unit, floats, wfs_min(n - at, WFS_STRETCH));
            narrow(floats, to + at * decoder->unit, wfs_min(n - at, WFS_STRETCH));
        }
    }
    return 0;
}

/* A cast or a scaling is asked only for whole elements. */
static int read_arranged(const decoding *d, uint64_t offset, void *to, size_t length,
                         wfs_error *error)
{
    const wfs_decoder *decoder = d->decoder;
    if (decoder->operation == WFS_OP_SCALE)
        return wfs_scale_read(decoder, d->inputs, offset / decoder->unit, length / decoder->unit,
                              to, error);
    if (decoder->operation > WFS_OP_ASSEMBLE)
        return read_cast(d, offset / decoder->unit, length / decoder->unit, to, error);
    if (decoder->operation)
        return wfs_assemble_read(decoder, d->inputs, offset, to, length, error);
    if (decoder->strides.rank)
        return wfs_gather_read(decoder, d->source, offset, to, length, error);
    return wfs_extent_read_with(&decoder->extent, d->source, decoder->start + offset, to, length,
                                d->inputs ? d->inputs->unpacker : NULL, error);
}

static int decode_units(const decoding *d, uint64_t first, size_t count, uint8_t *to,
                        wfs_error *error)
{
    const wfs_decoder *decoder = d->decoder;
    uint8_t *stored = decoder->widen ? d->stored : to;
    WFS_TRY(read_arranged(d, first * decoder->unit, stored, count * decoder->unit, error));
    wfs_words_adjust(decoder, stored, count);
    if (decoder->widen)
        wfs_widener_for(decoder->dtype)(stored, (wfs_float *)to, count);
    return 0;
}

static int read_changed(decoding d, uint64_t offset, uint8_t *to, size_t length, wfs_error *error)
{
    const wfs_decoder *decoder = d.decoder;
    size_t unit = decoder->widen
                      ? wfs_dtype_describe(decoder->dtype)->block_elements * sizeof(float)
                      : decoder->unit;
    /* An operation makes batches of its own. */
    size_t most =
        decoder->operation > WFS_OP_ASSEMBLE && !decoder->widen ? length : BATCH / decoder->unit;
    size_t batch = wfs_max(wfs_min(most, length / unit), 1);
    size_t room = decoder->widen ? batch * decoder->unit : 0;
    WFS_AUTOFREE uint8_t *scratch = malloc(room + unit);
    if (!scratch)
        return wfs_fail_memory(error);
    d.stored = scratch;
    d.edge = scratch + room;
    for (size_t n; length; offset += n, to += n, length -= n) {
        size_t skip = offset % unit;
        if (skip || length < unit) {
            n = wfs_min(unit - skip, length);
            WFS_TRY(decode_units(&d, offset / unit, 1, d.edge, error));
            memcpy(to, d.edge + skip, n);
        } else {
            n = wfs_min(length / unit, batch) * unit;
            WFS_TRY(decode_units(&d, offset / unit, n / unit, to, error));
        }
    }
    return 0;
}

int wfs_decoder_read(const wfs_decoder *decoder, const wfs_inputs *inputs, wfs_source *source,
                     uint64_t offset, void *to, size_t length, wfs_error *error)
{
    decoding d = {decoder, inputs, source};
    WFS_TRY(wfs_source_hold(source, error));
    int result = changes_values(decoder) ? read_changed(d, offset, to, length, error)
                                         : read_arranged(&d, offset, to, length, error);
    wfs_source_release(source);
    return result;
}

int wfs_operand_read(const wfs_operand *operand, const wfs_inputs *inputs, uint64_t offset,
                     void *to, size_t length, wfs_error *error)
{
    return wfs_decoder_read(&operand->decoder, inputs, inputs->sources[operand->source], offset, to,
                            length, error);
}
