#include "decode/announce.h"

#include "decode/packed/packed.h"

/* No source fetches less at a time, so a shorter gap travels anyway. */
#define LEAST_GAP (256 * WFS_KIB)

void wfs_joined_bytes_clear(wfs_joined_bytes *joined)
{
    if (joined->source)
        wfs_source_announce(joined->source, joined->start, joined->end - joined->start);
    *joined = (wfs_joined_bytes){0};
}

void wfs_announce_bytes(wfs_joined_bytes *joined, wfs_source *source, uint64_t offset,
                        uint64_t length)
{
    if (source != joined->source || offset < joined->start || offset >= joined->end + LEAST_GAP) {
        wfs_joined_bytes_clear(joined);
        *joined = (wfs_joined_bytes){source, offset, offset};
    }
    joined->end = wfs_max(joined->end, offset + length);
}

/* A table that is damaged is for the read to report. */
static int announce_packed(wfs_joined_bytes *joined, const wfs_extent *extent, wfs_source *source,
                           uint64_t offset, uint64_t length, wfs_error *error)
{
    uint64_t original = extent->coding.offset + offset;
    uint64_t first = wfs_packed_entry(extent, original / WFS_BLOCK);
    uint64_t last = wfs_packed_entry(extent, wfs_packed_blocks(original + length));
    uint64_t start;
    uint64_t end;
    WFS_TRY(wfs_source_read(source, first, &start, sizeof(start), error));
    WFS_TRY(wfs_source_read(source, last, &end, sizeof(end), error));
    if (start < end && end <= wfs_source_size(source))
        wfs_announce_bytes(joined, source, start, end - start);
    return 0;
}

static int announce_extent(wfs_joined_bytes *joined, const wfs_extent *extent, wfs_source *source,
                           uint64_t offset, uint64_t length, wfs_error *error)
{
    const wfs_coding *coding = &extent->coding;
    if (!length || !wfs_within(offset, length, extent->size) ||
        coding->encoding == WFS_ENCODING_INLINE)
        return 0;
    if (coding->encoding == WFS_ENCODING_PACKED)
        return announce_packed(joined, extent, source, offset, length, error);
    if (wfs_extent_is_plain(extent))
        wfs_announce_bytes(joined, source, extent->file_offset + offset, length);
    else if (length == extent->size && !coding->encoding)
        wfs_announce_bytes(joined, source, extent->file_offset, extent->deflated_size);
    else if (length == extent->size && !extent->deflated_size)
        wfs_announce_bytes(joined, source, extent->file_offset + coding->offset, coding->length);
    return 0;
}

/* The bytes from the first element to the end of the last, over DIMENSION and those after it. */
static uint64_t span_from(const wfs_decoder *decoder, size_t dimension)
{
    const wfs_strides *strides = &decoder->stored.strides;
    uint64_t elements = 1;
    for (size_t i = dimension; i < strides->rank; i++)
        elements += (strides->counts[i] - 1) * strides->steps[i];
    return elements * decoder->unit;
}

static int announce_strided(wfs_joined_bytes *joined, const wfs_decoder *decoder,
                            wfs_source *source, size_t dimension, uint64_t start, wfs_error *error)
{
    const wfs_strides *strides = &decoder->stored.strides;
    uint64_t step = dimension < strides->rank ? strides->steps[dimension] * decoder->unit : 0;
    if (step < span_from(decoder, dimension + 1) + LEAST_GAP)
        return announce_extent(joined, &decoder->stored.extent, source, start,
                               span_from(decoder, dimension), error);
    for (uint64_t i = 0; i < strides->counts[dimension]; i++)
        WFS_TRY(announce_strided(joined, decoder, source, dimension + 1, start + i * step, error));
    return 0;
}

/* The bytes that the stages start from, where the decoder gathers or computes them. */
static uint64_t arranged_size(const wfs_decoder *decoder)
{
    if (wfs_decoder_has_operands(decoder))
        return decoder->operation.size;
    uint64_t size = decoder->unit;
    for (size_t i = 0; i < decoder->stored.strides.rank; i++)
        size *= decoder->stored.strides.counts[i];
    return size;
}

static int announce_operand(wfs_joined_bytes *joined, const wfs_operand *operand,
                            const wfs_inputs *inputs, uint64_t offset, uint64_t length,
                            wfs_error *error)
{
    if (operand->source >= inputs->source_count)
        return 0;
    return wfs_announce_decoded(joined, &operand->decoder, inputs, inputs->sources[operand->source],
                                offset, length, error);
}

static int announce_difference(wfs_joined_bytes *joined, const wfs_computed *operation,
                               const wfs_inputs *inputs, uint64_t offset, uint64_t length,
                               wfs_error *error)
{
    const wfs_operand *operands = &inputs->operands[operation->first_operand];
    const wfs_extent blocks = {.coding.length = operation->difference.table};
    if (length && operands->source < inputs->source_count)
        WFS_TRY(announce_packed(joined, &blocks, inputs->sources[operands->source], offset, length,
                                error));
    if (operation->operand_count <= WFS_DIFFERENCE_BASE)
        return 0;
    return announce_operand(joined, &operands[WFS_DIFFERENCE_BASE], inputs, offset, length, error);
}

int wfs_announce_decoded(wfs_joined_bytes *joined, const wfs_decoder *decoder,
                         const wfs_inputs *inputs, wfs_source *source, uint64_t offset,
                         uint64_t length, wfs_error *error)
{
    const wfs_stored *stored = &decoder->stored;
    uint64_t first = offset / wfs_decoder_final_unit(decoder);
    uint64_t count = wfs_divide_up(offset + length, wfs_decoder_final_unit(decoder)) - first;
    if (decoder->kind == WFS_STORED && !stored->strides.rank)
        return announce_extent(joined, &stored->extent, source,
                               stored->start + first * decoder->unit, count * decoder->unit, error);
    if (decoder->kind == WFS_OP_DIFFERENCE)
        return announce_difference(joined, &decoder->operation, inputs, first * decoder->unit,
                                   count * decoder->unit, error);
    uint64_t total = arranged_size(decoder) / decoder->unit;
    if (decoder->kind == WFS_STORED)
        return count < total ? 0
                             : announce_strided(joined, decoder, source, 0, stored->start, error);
    const wfs_operand *operands = &inputs->operands[decoder->operation.first_operand];
    for (size_t i = 0; i < decoder->operation.operand_count; i++) {
        uint64_t width = operands[i].size / total;
        if (wfs_operand_is_in_step(decoder, i))
            WFS_TRY(announce_operand(joined, &operands[i], inputs, first * width, count * width,
                                     error));
        else if (count >= total)
            WFS_TRY(announce_operand(joined, &operands[i], inputs, 0, operands[i].size, error));
    }
    return 0;
}
