/* Adds the scaled product of two thin matrices to a matrix of weights.
 *
 * Each element of the product is summed alone, over the rank and in order, so it does not matter
 * where a read starts or ends. A read takes the rows of the left factor that it needs, and all of
 * the right one, which is as large as `rank` rows of the weights. */
#include "base/cleanup.h"
#include "base/size.h"
#include "decode/ops/operation.h"
#include "decode/ops/sums.h"

/* Elements of the weights, and of the left factor, that are read at a time. */
#define BATCH 262144
/* The products of one tile fill half of the registers of AVX2 and of NEON. */
#define TILE_ROWS 4
#define TILE_COLUMNS 16
/* Columns whose products stay in the L1 cache until they are added. */
#define STRIP 512

typedef float lanes __attribute__((vector_size(TILE_COLUMNS / 2 * sizeof(float))));

typedef struct merging {
    const wfs_decoder *decoder;
    const wfs_merging *shape;
    const wfs_operands *operands;
    wfs_operand weights;
    wfs_dtype dtype; /* of those */
    size_t unit;
    float *right; /* `rank` rows, and a tile's width of zeros */
    /* The rest is one batch's. */
    float *left; /* for each of the rank, `height` numbers */
    size_t height;
    uint8_t *numbers; /* the weights */
    uint64_t first;
    uint64_t end;
    uint8_t *to;
} merging;

static void merging_clear(merging *m)
{
    free(m->right);
    free(m->left);
    free(m->numbers);
}

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    const wfs_merging *shape = &decoder->operation.merge;
    uint64_t count = decoder->operation.size / decoder->unit;
    if (decoder->operation.operand_count != WFS_MERGE_OPERANDS ||
        !wfs_narrower_for(decoder->dtype) || !wfs_merging_is_within_limits(shape))
        return false;
    if (shape->rounding >= WFS_DTYPE_COUNT || shape->rounding == WFS_DTYPE_F64 ||
        !wfs_narrower_for(shape->rounding))
        return false;
    return shape->is_transposed <= 1 && count % shape->columns == 0 &&
           count / shape->columns == shape->rows &&
           count <= operands[WFS_MERGE_WEIGHTS].size / sizeof(float) &&
           shape->rows <= operands[WFS_MERGE_LEFT].size / sizeof(float) / shape->rank &&
           shape->columns <= operands[WFS_MERGE_RIGHT].size / sizeof(float) / shape->rank;
}

/* Reads COUNT lines of a factor from number FIRST on, of the TOTAL that it has, into `rank` rows of
 * WIDTH. A line is `rank` numbers, which lie together in the operand if ARE_TOGETHER. */
static int read_factor(const merging *m, size_t which, bool are_together, uint64_t total,
                       uint64_t first, size_t count, float *to, size_t width, wfs_error *error)
{
    const wfs_operands *operands = m->operands;
    const wfs_operand *factor = &operands->items[which];
    size_t rank = m->shape->rank;
    if (!are_together) {
        for (size_t k = 0; k < rank; k++)
            WFS_TRY(operands->read(factor, operands->inputs, (k * total + first) * sizeof(float),
                                   to + k * width, count * sizeof(float), error));
        return 0;
    }
    WFS_AUTOFREE float *lines = malloc(count * rank * sizeof(float));
    if (!lines)
        return wfs_fail_memory(error);
    WFS_TRY(operands->read(factor, operands->inputs, first * rank * sizeof(float), lines,
                           count * rank * sizeof(float), error));
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < rank; k++)
            to[k * width + i] = lines[i * rank + k];
    return 0;
}

INLINE void multiply_tile(const merging *m, const float *left, const float *right, float *products)
{
    lanes sums[TILE_ROWS][2] = {0};
    for (size_t k = 0; k < m->shape->rank; k++, left += m->height, right += m->shape->columns) {
        lanes low;
        lanes high;
        memcpy(&low, right, sizeof(low));
        memcpy(&high, right + TILE_COLUMNS / 2, sizeof(high));
        for (size_t i = 0; i < TILE_ROWS; i++) {
            sums[i][0] += left[i] * low;
            sums[i][1] += left[i] * high;
        }
    }
    for (size_t i = 0; i < TILE_ROWS; i++) {
        memcpy(products + i * STRIP, &sums[i][0], sizeof(lanes));
        memcpy(products + i * STRIP + TILE_COLUMNS / 2, &sums[i][1], sizeof(lanes));
    }
}

/* Gives what the batch wants of COUNT elements from number START on, whose PRODUCTS are spent. */
INLINE void add_products(const merging *m, uint64_t start, size_t count, float *products)
{
    uint64_t first = wfs_max(start, m->first);
    count = wfs_sub_sat(wfs_min(start + count, m->end), first);
    if (!count)
        return;
    _Alignas(64) float room[STRIP];
    float *sums = products + (first - start);
    float scale = m->shape->scale;
    for (size_t i = 0; i < count; i++)
        sums[i] *= scale;
    if (m->shape->rounding != WFS_DTYPE_F32) {
        wfs_narrower_for(m->shape->rounding)(sums, (uint8_t *)room, count);
        wfs_widener_for(m->shape->rounding)((uint8_t *)room, sums, count);
    }
    const wfs_float *weights =
        as_floats(m->numbers + (first - m->first) * m->unit, m->dtype, count, room);
    for (size_t i = 0; i < count; i++)
        sums[i] = with_one_nan(weights[i] + sums[i]);
    wfs_narrower_for(m->decoder->dtype)(sums, m->to + (first - m->first) * m->decoder->unit, count);
}

/* A strip of the right factor stays in the cache while it serves all the rows. */
INLINE void merge_batch(const merging *m)
{
    _Alignas(64) float products[TILE_ROWS * STRIP];
    uint64_t columns = m->shape->columns;
    uint64_t top = m->first / columns;
    bool is_one_row = m->end - top * columns <= columns;
    uint64_t end = is_one_row ? m->end - top * columns : columns;
    for (uint64_t column = is_one_row ? m->first % columns : 0; column < end; column += STRIP) {
        size_t count = wfs_min(end - column, STRIP);
        for (size_t row = 0; (top + row) * columns < m->end; row += TILE_ROWS) {
            for (size_t at = 0; at < count; at += TILE_COLUMNS)
                multiply_tile(m, m->left + row, m->right + column + at, products + at);
            for (size_t i = 0; i < TILE_ROWS; i++)
                add_products(m, (top + row + i) * columns + column, count, products + i * STRIP);
        }
    }
}

VECTOR_TARGET static void merge_batch_in_vectors(const merging *m)
{
    merge_batch(m);
}

static int read_batch(merging *m, wfs_error *error)
{
    const wfs_merging *shape = m->shape;
    uint64_t top = m->first / shape->columns;
    WFS_TRY(read_factor(m, WFS_MERGE_LEFT, !shape->is_transposed, shape->rows, top,
                        wfs_divide_up(m->end, shape->columns) - top, m->left, m->height, error));
    return m->operands->read(&m->weights, m->operands->inputs, m->first * m->unit, m->numbers,
                             (m->end - m->first) * m->unit, error);
}

static int merge(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset,
                 void *to, size_t length, wfs_error *error)
{
    const wfs_merging *shape = &decoder->operation.merge;
    uint64_t columns = shape->columns;
    uint64_t end = (offset + length) / decoder->unit;
    WFS_AUTO(merging) m = {decoder,
                           shape,
                           operands,
                           operands->items[WFS_MERGE_WEIGHTS],
                           .first = offset / decoder->unit,
                           .to = to};
    m.dtype = wfs_operand_defer_widening(&m.weights);
    m.unit = wfs_dtype_describe(m.dtype)->block_bytes;
    size_t rows = wfs_divide_up(end, columns) - m.first / columns;
    rows = wfs_min(rows, wfs_divide_up(BATCH, wfs_max(columns, shape->rank)));
    m.height = wfs_round_up(rows, TILE_ROWS);
    m.right = malloc((shape->rank * columns + TILE_COLUMNS) * sizeof(float));
    m.left = calloc(shape->rank * m.height, sizeof(float));
    m.numbers = malloc(wfs_min(m.height * columns, end - m.first) * m.unit);
    if (!m.right || !m.left || !m.numbers)
        return wfs_fail_memory(error);
    memset(m.right + shape->rank * columns, 0, TILE_COLUMNS * sizeof(float));
    WFS_TRY(read_factor(&m, WFS_MERGE_RIGHT, shape->is_transposed, columns, 0, columns, m.right,
                        columns, error));
    for (; m.first < end; m.to += (m.end - m.first) * decoder->unit, m.first = m.end) {
        m.end = wfs_min(end, (m.first / columns + m.height) * columns);
        WFS_TRY(read_batch(&m, error));
        if (HAS_VECTOR_TARGET)
            merge_batch_in_vectors(&m);
        else
            merge_batch(&m);
    }
    return 0;
}

const wfs_operation_rules wfs_merge_rules = {is_sound, merge, .is_elementwise = true,
                                             .max_operands = WFS_MERGE_OPERANDS};
