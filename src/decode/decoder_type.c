#include "decode/decoder_type.h"

#include <assert.h>
#include <string.h>

/* An initialiser need not clear more of a union than the member that it names. */
static wfs_decoder blank(wfs_decoder_kind kind, wfs_dtype dtype)
{
    wfs_decoder decoder;
    memset(&decoder, 0, sizeof(decoder));
    decoder.kind = kind;
    decoder.unit = wfs_dtype_describe(dtype)->block_bytes;
    decoder.dtype = (uint16_t)dtype;
    return decoder;
}

wfs_decoder wfs_decoder_new(wfs_extent extent, wfs_dtype dtype)
{
    wfs_decoder decoder = blank(WFS_STORED, dtype);
    decoder.stored.extent = extent;
    return decoder;
}

wfs_decoder wfs_decoder_of_operation(wfs_decoder_kind kind, wfs_dtype dtype, uint64_t size)
{
    assert(kind != WFS_STORED && kind < WFS_DECODER_KINDS);
    wfs_decoder decoder = blank(kind, dtype);
    decoder.operation.size = size;
    return decoder;
}

/* Whether it gives the bytes of its extent as they are. */
static bool is_only_extent(const wfs_decoder *decoder)
{
    return decoder->kind == WFS_STORED && !wfs_decoder_is_strided(decoder) &&
           !wfs_decoder_has_stages(decoder);
}

bool wfs_decoder_is_plain(const wfs_decoder *decoder)
{
    return is_only_extent(decoder) && wfs_extent_is_plain(&decoder->stored.extent);
}

bool wfs_decoder_only_unpacks(const wfs_decoder *decoder)
{
    return is_only_extent(decoder) && decoder->stored.extent.coding.encoding == WFS_ENCODING_PACKED;
}

uint64_t wfs_decoder_original_offset(const wfs_decoder *decoder)
{
    assert(wfs_decoder_only_unpacks(decoder));
    return decoder->stored.extent.coding.offset + decoder->stored.start;
}

uint64_t wfs_decoder_original_size(const wfs_decoder *decoder)
{
    assert(wfs_decoder_only_unpacks(decoder));
    return decoder->stored.extent.coding.outer_size;
}

bool wfs_strides_merge(wfs_strides *merged, const uint64_t *shape, const uint64_t *strides,
                       size_t rank)
{
    *merged = (wfs_strides){0};
    for (size_t i = 0; i < rank; i++)
        if (shape[i] == 0)
            return true;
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
    assert(decoder->kind == WFS_STORED);
    wfs_strides merged;
    if (!wfs_strides_merge(&merged, shape, strides, rank))
        return false;
    bool is_in_order = merged.rank == 1 && merged.steps[0] == 1;
    decoder->stored.strides = is_in_order ? (wfs_strides){0} : merged;
    return true;
}

bool wfs_decoder_set_result(wfs_decoder *decoder, wfs_dtype dtype)
{
    assert(wfs_decoder_has_operands(decoder));
    uint64_t count = decoder->operation.size / decoder->unit;
    decoder->dtype = (uint16_t)dtype;
    decoder->unit = wfs_dtype_describe(dtype)->block_bytes;
    return !__builtin_mul_overflow(count, decoder->unit, &decoder->operation.size);
}

wfs_dtype wfs_operand_defer_widening(wfs_operand *operand)
{
    wfs_decoder *decoder = &operand->decoder;
    if (!wfs_decoder_widens(decoder) || wfs_dtype_describe(decoder->dtype)->block_elements > 1)
        return WFS_DTYPE_F32;
    decoder->stages &= ~WFS_STAGE_WIDEN;
    operand->size = operand->size / sizeof(float) * decoder->unit;
    return decoder->dtype;
}
