#include "decode/decoder.h"

#include <assert.h>
#include <string.h>

#include "base/size.h"
#include "decode/gather.h"
#include "decode/ops/operation.h"

/* Stored bytes decoded at a time: they stay in the L2 cache between the read and the conversion. */
#define BATCH (96 * WFS_KIB)

#define KIND_ROW(KIND, name, parameters)                                                           \
    [WFS_OP_##                                                                                     \
        KIND] = {offsetof(wfs_decoder, operation.name) + sizeof(parameters), &wfs_##name##_rules},
static const struct {
    size_t used; /* the bytes of a decoder that have a meaning */
    const wfs_operation_rules *rules;
} kinds[WFS_DECODER_KINDS] = {[WFS_STORED] = {offsetof(wfs_decoder, stored) + sizeof(wfs_stored)},
                              WFS_OPERATIONS(KIND_ROW)};

static bool is_elementwise(const wfs_decoder *decoder)
{
    return wfs_decoder_has_operands(decoder) && kinds[decoder->kind].rules->is_elementwise;
}

size_t wfs_decoder_final_unit(const wfs_decoder *decoder)
{
    if (wfs_decoder_widens(decoder))
        return wfs_dtype_describe(decoder->dtype)->block_elements * sizeof(float);
    return decoder->unit;
}

static bool has_known_form(const wfs_decoder *decoder)
{
    static const uint8_t zeros[sizeof(*decoder)];
    if (decoder->kind >= WFS_DECODER_KINDS || decoder->stages & ~WFS_ALL_STAGES)
        return false;
    size_t used = kinds[decoder->kind].used;
    return memcmp((const uint8_t *)decoder + used, zeros, sizeof(*decoder) - used) == 0;
}

static bool has_sound_elements(const wfs_decoder *decoder)
{
    if (decoder->dtype >= WFS_DTYPE_COUNT || !decoder->unit)
        return false;
    const wfs_dtype_info *info = wfs_dtype_describe(decoder->dtype);
    if (decoder->dtype != WFS_DTYPE_UNKNOWN && decoder->unit != info->block_bytes)
        return false;
    if (wfs_decoder_widens(decoder) && !wfs_dtype_widens(decoder->dtype))
        return false;
    return !decoder->word || decoder->unit % decoder->word == 0;
}

/* Sets SIZE to the bytes that there are before any widening. */
static bool is_sound_stored(const wfs_decoder *decoder, uint64_t file_size, uint64_t *size)
{
    const wfs_stored *stored = &decoder->stored;
    const wfs_strides *strides = &stored->strides;
    if (!wfs_extent_is_sound(&stored->extent, file_size) || decoder->unit > stored->extent.size ||
        strides->rank > WFS_MAX_STRIDED_RANK || stored->start > stored->extent.size)
        return false;
    *size = stored->extent.size - stored->start;
    if (!strides->rank)
        return true;
    uint64_t elements = *size / decoder->unit;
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

/* Ends a cycle, and keeps the work for a byte in proportion to the COUNT of operands, which has a
 * limit. The operands may not be checked yet. */
static bool is_shallow(const wfs_decoder *decoder, const wfs_inputs *inputs, size_t depth,
                       bool is_reread, size_t *count)
{
    if (!wfs_decoder_has_operands(decoder))
        return true;
    const wfs_computed *operation = &decoder->operation;
    if (decoder->kind >= WFS_DECODER_KINDS || depth == WFS_MAX_OPERATIONS ||
        !wfs_within(operation->first_operand, operation->operand_count, inputs->operand_count))
        return false;
    size_t max_operands = kinds[decoder->kind].rules->max_operands;
    if (!max_operands)
        return true; /* its own check sees that they are stored */
    *count += operation->operand_count;
    if (operation->operand_count > max_operands || *count > WFS_MAX_OPERANDS)
        return false;
    for (size_t i = 0; i < operation->operand_count; i++) {
        const wfs_decoder *below = &inputs->operands[operation->first_operand + i].decoder;
        bool rereads = !wfs_operand_is_in_step(decoder, i);
        if ((rereads && is_reread) ||
            !is_shallow(below, inputs, depth + 1, is_reread || rereads, count))
            return false;
    }
    return true;
}

/* Sets SIZE likewise. */
static bool is_sound_operation(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t *size)
{
    *size = decoder->operation.size;
    if (*size > INT64_MAX || *size < decoder->unit)
        return false;
    if (!decoder->operation.operand_count || !is_shallow(decoder, inputs, 0, false, &(size_t){0}))
        return false;
    if (is_elementwise(decoder) && *size % decoder->unit)
        return false;
    const wfs_operand *operands = &inputs->operands[decoder->operation.first_operand];
    return kinds[decoder->kind].rules->is_sound(decoder, operands);
}

bool wfs_decoder_is_sound(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t source,
                          uint64_t from, uint64_t length)
{
    if (source >= inputs->source_count || !has_known_form(decoder) || !has_sound_elements(decoder))
        return false;
    uint64_t size;
    if (wfs_decoder_has_operands(decoder)) {
        if (!is_sound_operation(decoder, inputs, &size))
            return false;
    } else if (!is_sound_stored(decoder, wfs_source_size(inputs->sources[source]), &size)) {
        return false;
    }
    if (wfs_decoder_widens(decoder) &&
        __builtin_mul_overflow(size / decoder->unit, wfs_decoder_final_unit(decoder), &size))
        return false;
    return wfs_within(from, length, size);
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

typedef struct decoding {
    const wfs_decoder *decoder;
    const wfs_inputs *inputs;
    wfs_source *source;
    uint8_t *stored; /* room for a batch */
    uint8_t *edge;   /* room for one decoded unit, of which only a part is wanted */
} decoding;

static const char *operand_path(const wfs_operand *operand, const wfs_inputs *inputs)
{
    return wfs_source_path(inputs->sources[operand->source]);
}

/* The bytes that the stages start from. */
static int read_arranged(const decoding *d, uint64_t offset, void *to, size_t length,
                         wfs_error *error)
{
    const wfs_decoder *decoder = d->decoder;
    if (wfs_decoder_has_operands(decoder)) {
        assert(d->inputs);
        wfs_operands operands = {&d->inputs->operands[decoder->operation.first_operand],
                                 decoder->operation.operand_count, d->inputs, wfs_operand_read,
                                 operand_path};
        return kinds[decoder->kind].rules->read(decoder, &operands, offset, to, length, error);
    }
    const wfs_stored *stored = &decoder->stored;
    if (stored->strides.rank)
        return wfs_gather_read(stored, decoder->unit, d->source, offset, to, length, error);
    return wfs_extent_read_with(&stored->extent, d->source, stored->start + offset, to, length,
                                d->inputs ? d->inputs->unpacker : NULL, error);
}

static int decode_units(const decoding *d, uint64_t first, size_t count, uint8_t *to,
                        wfs_error *error)
{
    const wfs_decoder *decoder = d->decoder;
    uint8_t *stored = wfs_decoder_widens(decoder) ? d->stored : to;
    WFS_TRY(read_arranged(d, first * decoder->unit, stored, count * decoder->unit, error));
    wfs_words_adjust(decoder, stored, count);
    if (wfs_decoder_widens(decoder))
        wfs_widener_for(decoder->dtype)(stored, (wfs_float *)to, count);
    return 0;
}

/* An element that is cut by either end of the read is made aside. */
static int read_by_elements(decoding d, uint64_t offset, uint8_t *to, size_t length,
                            wfs_error *error)
{
    const wfs_decoder *decoder = d.decoder;
    size_t unit = wfs_decoder_final_unit(decoder);
    size_t most = BATCH / decoder->unit;
    if (is_elementwise(decoder) && !wfs_decoder_widens(decoder))
        most = length; /* it makes batches of its own */
    size_t batch = wfs_max(wfs_min(most, length / unit), 1);
    size_t room = wfs_decoder_widens(decoder) ? batch * decoder->unit : 0;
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
    int result;
    if (wfs_decoder_has_stages(decoder) || is_elementwise(decoder))
        result = read_by_elements(d, offset, to, length, error);
    else
        result = read_arranged(&d, offset, to, length, error);
    wfs_source_release(source);
    return result;
}

int wfs_operand_read(const wfs_operand *operand, const wfs_inputs *inputs, uint64_t offset,
                     void *to, size_t length, wfs_error *error)
{
    return wfs_decoder_read(&operand->decoder, inputs, inputs->sources[operand->source], offset, to,
                            length, error);
}
