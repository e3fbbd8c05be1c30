/* Applies scales that are separate tensors, as a wfs_scaling describes them.
 *
 * The result is made a stretch of a row at a time, by way of float32, in the order of operations
 * and with the roundings that each scheme's own library has. Each operand is read through a window
 * of its own, and the scales of one row are kept while the rows that follow share them. All of that
 * belongs to one call. The operands' sizes are checked as they are read. */
#include <assert.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "decode/ops/narrow.h"
#include "decode/ops/operation.h"
#include "decode/quant/blocks.h"

/* Read with the bytes that are wanted, for the rows that follow. */
#define AHEAD_OF_VALUES (64 * WFS_KIB)
#define AHEAD_OF_SCALES (2 * WFS_KIB)

typedef struct window {
    uint8_t *bytes;
    uint64_t start;
    size_t length;
    size_t room;
} window;

typedef struct scaling {
    const wfs_scaling *scheme;
    const wfs_operands *given;
    wfs_error *error;
    wfs_operand operands[WFS_MAX_SCALE_OPERANDS]; /* copies, the values' without its widening */
    wfs_dtype dtype;                              /* of values that are not packed */
    size_t ahead;                                 /* of the values */
    window windows[WFS_MAX_SCALE_OPERANDS];
    uint64_t groups;    /* in a row */
    uint64_t scale_row; /* that the next two are of */
    float *scales;
    float *offsets;
} scaling;

static void scaling_clear(scaling *s)
{
    for (size_t i = 0; i < WFS_MAX_SCALE_OPERANDS; i++)
        free(s->windows[i].bytes);
    free(s->scales);
}

static bool has_zero_points(const wfs_scaling *scheme)
{
    return scheme->adjustment == WFS_ADJUST_SUBTRACT ||
           scheme->adjustment == WFS_ADJUST_SUBTRACT_NEXT;
}

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    const wfs_scaling *s = &decoder->operation.scale;
    size_t count = 2U + (s->adjustment != WFS_ADJUST_NOTHING) + (s->has_groups != 0);
    if (!wfs_narrower_for(decoder->dtype) || decoder->operation.operand_count != count)
        return false;
    if (!s->rows || !s->columns || !s->block_rows || !s->block_columns ||
        wfs_divide_up(s->columns, s->block_columns) > WFS_MAX_GROUPS)
        return false;
    if (s->packing > WFS_PACKED_FP4_HIGH_FIRST || s->adjustment > WFS_ADJUST_DIVIDE)
        return false;
    bool has_fields = s->packing != WFS_PACKED_NOT || has_zero_points(s);
    if (has_fields && (s->bits < 1 || s->bits > 8))
        return false;
    /* The groups are the fourth operand, so there must be a third. */
    if (s->has_groups && s->adjustment == WFS_ADJUST_NOTHING)
        return false;
    return s->rounding == WFS_DTYPE_F32 || s->rounding == WFS_DTYPE_F16 ||
           s->rounding == WFS_DTYPE_BF16;
}

static int fail_damaged(const scaling *s, size_t operand, const char *why)
{
    return wfs_fail(s->error, EIO, "%s: a quantised tensor is damaged: %s",
                    s->given->path(&s->operands[operand], s->given->inputs), why);
}

/* Points BYTES at LENGTH of an operand's, and at one more that may be anything. */
static int fetch(scaling *s, size_t operand, uint64_t offset, size_t length, const uint8_t **bytes)
{
    window *w = &s->windows[operand];
    uint64_t size = s->operands[operand].size;
    if (!wfs_within(offset, length, size))
        return fail_damaged(s, operand, "a part of it is too short");
    if (!w->bytes || offset < w->start || !wfs_within(offset - w->start, length, w->length)) {
        bool is_long = operand == WFS_SCALE_VALUES || operand == WFS_SCALE_GROUPS;
        size_t wanted = wfs_min(length + (is_long ? s->ahead : AHEAD_OF_SCALES), size - offset);
        if (wanted >= w->room) {
            free(w->bytes);
            w->room = wanted + 1;
            w->bytes = malloc(w->room);
        }
        if (!w->bytes)
            return wfs_fail_memory(s->error);
        WFS_TRY(s->given->read(&s->operands[operand], s->given->inputs, offset, w->bytes, wanted,
                               s->error));
        w->bytes[wanted] = 0;
        w->start = offset;
        w->length = wanted;
    }
    *bytes = w->bytes + (offset - w->start);
    return 0;
}

/* The place of a row's field in the stream of them. AWQ keeps the even rows of eight first. */
static uint64_t field_of(const wfs_scaling *scheme, uint64_t row)
{
    if (scheme->packing != WFS_PACKED_AWQ)
        return row;
    return (row & ~(uint64_t)7) | (row & 1) << 2 | (row & 7) >> 1;
}

/* Words of fields for successive rows lie in rows of their own. A field may span two. */
static int read_zeros(scaling *s, uint64_t row)
{
    unsigned bits = s->scheme->bits;
    uint64_t bit = field_of(s->scheme, row) * bits;
    size_t spanned = bit % 32 + bits > 32;
    const uint8_t *words = NULL;
    WFS_TRY(fetch(s, WFS_SCALE_ADJUSTMENT, bit / 32 * s->groups * 4, (1 + spanned) * s->groups * 4,
                  &words));
    assert(words);
    for (size_t g = 0; g < s->groups; g++) {
        uint64_t pair = word_at(words, g) | (uint64_t)word_at(words, g + spanned * s->groups) << 32;
        uint64_t zero = (pair >> bit % 32) + (s->scheme->adjustment == WFS_ADJUST_SUBTRACT_NEXT);
        s->offsets[g] = (float)(zero & ((1U << bits) - 1));
    }
    return 0;
}

static int read_scales(scaling *s, uint64_t row)
{
    const wfs_scaling *scheme = s->scheme;
    uint64_t scale_row = row / scheme->rows * wfs_divide_up(scheme->rows, scheme->block_rows) +
                         row % scheme->rows / scheme->block_rows;
    if (scale_row == s->scale_row)
        return 0;
    s->scale_row = scale_row;
    size_t size = s->groups * sizeof(float);
    const uint8_t *bytes;
    float factor;
    size_t pitch = size + scheme->spare_scales * sizeof(float);
    WFS_TRY(fetch(s, WFS_SCALE_SCALES, scale_row * pitch, size, &bytes));
    memcpy(s->scales, bytes, size);
    if (scheme->adjustment == WFS_ADJUST_ADD) {
        WFS_TRY(fetch(s, WFS_SCALE_ADJUSTMENT, scale_row * pitch, size, &bytes));
        memcpy(s->offsets, bytes, size);
    } else if (scheme->adjustment == WFS_ADJUST_MULTIPLY ||
               scheme->adjustment == WFS_ADJUST_DIVIDE) {
        WFS_TRY(fetch(s, WFS_SCALE_ADJUSTMENT, 0, sizeof(factor), &bytes));
        memcpy(&factor, bytes, sizeof(factor));
        for (size_t g = 0; g < s->groups; g++)
            s->scales[g] = scheme->adjustment == WFS_ADJUST_DIVIDE ? s->scales[g] / factor
                                                                   : s->scales[g] * factor;
    } else if (has_zero_points(scheme)) {
        return read_zeros(s, row);
    }
    return 0;
}

static int unpack_values(scaling *s, uint64_t row, uint64_t column, size_t count,
                         wfs_float *restrict to)
{
    const wfs_scaling *scheme = s->scheme;
    const uint8_t *bytes;
    if (scheme->packing == WFS_PACKED_ALONG) {
        size_t bits = scheme->bits;
        uint64_t start = (row * scheme->columns + column) * bits;
        WFS_TRY(fetch(s, WFS_SCALE_VALUES, start / 8, wfs_divide_up(start % 8 + count * bits, 8),
                      &bytes));
        for (size_t i = 0, bit = start % 8; i < count; i++, bit += bits)
            to[i] =
                (float)((bytes[bit / 8] | bytes[bit / 8 + 1] << 8) >> bit % 8 & ((1 << bits) - 1));
    } else if (scheme->packing == WFS_PACKED_AWQ) {
        unsigned shift = field_of(scheme, row) % 8 * 4;
        WFS_TRY(fetch(s, WFS_SCALE_VALUES, (row / 8 * scheme->columns + column) * 4, count * 4,
                      &bytes));
        for (size_t i = 0; i < count; i++)
            to[i] = (float)(int32_t)(word_at(bytes, i) >> shift & 15);
    } else if (scheme->packing == WFS_PACKED_FP4_ACROSS) {
        WFS_TRY(fetch(s, WFS_SCALE_VALUES, row / 2 * scheme->columns + column, count, &bytes));
        for (size_t i = 0; i < count; i++)
            to[i] = wfs_fp4_values[bytes[i] >> (row % 2 * 4) & 15];
    } else if (scheme->packing == WFS_PACKED_FP4_HIGH_FIRST) {
        uint64_t start = row * scheme->columns + column;
        WFS_TRY(fetch(s, WFS_SCALE_VALUES, start / 2, wfs_divide_up(start % 2 + count, 2), &bytes));
        for (size_t i = 0, at = start % 2; i < count; i++, at++)
            to[i] = wfs_fp4_values[bytes[at / 2] >> (at % 2 ? 0 : 4) & 15];
    } else {
        size_t unit = wfs_dtype_describe(s->dtype)->block_bytes;
        WFS_TRY(fetch(s, WFS_SCALE_VALUES, (row * scheme->columns + column) * unit, count * unit,
                      &bytes));
        if (s->dtype == WFS_DTYPE_F32)
            memcpy(to, bytes, count * unit);
        else
            wfs_widener_for(s->dtype)(bytes, to, count);
    }
    return 0;
}

static void round_as_scales(const scaling *s, wfs_float *numbers, size_t count)
{
    uint8_t narrow[WFS_STRETCH * sizeof(uint16_t)];
    if (s->scheme->rounding == WFS_DTYPE_F32)
        return;
    wfs_narrower_for(s->scheme->rounding)(numbers, narrow, count);
    wfs_widener_for(s->scheme->rounding)(narrow, numbers, count);
}

static int multiply_by_groups(scaling *s, uint64_t column, size_t count, wfs_float *restrict to)
{
    const uint8_t *groups;
    WFS_TRY(fetch(s, WFS_SCALE_GROUPS, column * 4, count * 4, &groups));
    for (size_t i = 0; i < count; i++) {
        uint32_t g = word_at(groups, i);
        if (g >= s->groups)
            return fail_damaged(s, WFS_SCALE_GROUPS, "its g_idx names a group that has no scale");
        to[i] = (to[i] - s->offsets[g]) * s->scales[g];
    }
    return 0;
}

/* Multiplies each block's stretch, or else adds to it. */
INLINE void apply_blocks(const scaling *s, uint64_t column, size_t count, wfs_float *restrict to,
                         bool adds)
{
    uint64_t width = s->scheme->block_columns;
    bool subtracts = s->scheme->adjustment != WFS_ADJUST_ADD;
    if (width == 1 && !s->scheme->adjustment) {
        for (size_t i = 0; i < count; i++)
            to[i] *= s->scales[column + i];
        return;
    }
    size_t g = column / width;
    for (size_t at = 0, n = wfs_min(width - column % width, count); at < count;
         at += n, n = wfs_min(width, count - at), g++) {
        float scale = s->scales[g];
        float offset = subtracts || adds ? s->offsets[g] : 0;
        for (size_t i = at; adds && i < at + n; i++)
            to[i] += offset;
        for (size_t i = at; !adds && i < at + n; i++)
            to[i] = (to[i] - offset) * scale;
    }
}

VECTOR_TARGET static void multiply_in_vectors(const scaling *s, uint64_t column, size_t count,
                                              wfs_float *restrict to)
{
    apply_blocks(s, column, count, to, false);
}

static int make_stretch(scaling *s, uint64_t row, uint64_t column, size_t count, wfs_float *to)
{
    WFS_TRY(read_scales(s, row));
    WFS_TRY(unpack_values(s, row, column, count, to));
    if (s->scheme->has_groups)
        WFS_TRY(multiply_by_groups(s, column, count, to));
    else if (HAS_VECTOR_TARGET)
        multiply_in_vectors(s, column, count, to);
    else
        apply_blocks(s, column, count, to, false);
    round_as_scales(s, to, count);
    if (s->scheme->adjustment == WFS_ADJUST_ADD) {
        apply_blocks(s, column, count, to, true);
        round_as_scales(s, to, count);
    }
    return 0;
}

static int apply_scales(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset,
                        void *to, size_t length, wfs_error *error)
{
    const wfs_scaling *scheme = &decoder->operation.scale;
    uint64_t first = offset / decoder->unit;
    size_t count = length / decoder->unit;
    WFS_AUTO(scaling) s = {scheme,
                           operands,
                           error,
                           .ahead = wfs_min(count * sizeof(float), AHEAD_OF_VALUES),
                           .groups = wfs_divide_up(scheme->columns, scheme->block_columns),
                           .scale_row = UINT64_MAX};
    if (!(s.scales = calloc(2 * s.groups, sizeof(float))))
        return wfs_fail_memory(error);
    s.offsets = s.scales + s.groups;
    assert(operands->count <= WFS_MAX_SCALE_OPERANDS);
    memcpy(s.operands, operands->items, operands->count * sizeof(wfs_operand));
    if (scheme->packing == WFS_PACKED_NOT)
        s.dtype = wfs_operand_defer_widening(s.operands);
    _Alignas(64) float floats[WFS_STRETCH];
    for (size_t done = 0, n; done < count; done += n) {
        uint64_t column = (first + done) % scheme->columns;
        n = wfs_min(wfs_min(scheme->columns - column, count - done), WFS_STRETCH);
        WFS_TRY(make_stretch(&s, (first + done) / scheme->columns, column, n, floats));
        wfs_narrower_for(decoder->dtype)(floats, (uint8_t *)to + done * decoder->unit, n);
    }
    return 0;
}

const wfs_operation_rules wfs_scale_rules = {is_sound, apply_scales, .is_elementwise = true,
                                             .max_operands = WFS_MAX_SCALE_OPERANDS};
