/* Gives one segment of a difference, from the blocks in its file and the base's tensor.
 *
 * It is an operation, and no packed extent, so it is never left to a GPU's kernel. */
#include "decode/packed/difference.h"

#include <string.h>

#include "decode/ops/operation.h"

/* Blocks that are read from the file at once. */
#define BATCH 16

typedef struct restoring {
    const wfs_decoder *decoder;
    const wfs_operands *operands;
    uint64_t first; /* the batch's block, counted in the segment */
    uint64_t whole; /* the blocks before this end within what is wanted */
    uint64_t based; /* the blocks before this have the base's bytes in their places */
    uint64_t offsets[BATCH + 1];
    uint8_t *blocks;
    uint8_t *edge; /* room for a block of which only a part is wanted */
} restoring;

static void restoring_clear(restoring *r)
{
    free(r->blocks);
    free(r->edge);
}

static bool is_sound(const wfs_decoder *decoder, const wfs_operand *operands)
{
    const wfs_computed *operation = &decoder->operation;
    if (operation->operand_count > WFS_DIFFERENCE_BASE &&
        operands[WFS_DIFFERENCE_BASE].size != operation->size)
        return false;
    return wfs_decoder_is_plain(&operands[WFS_DIFFERENCE_FILE].decoder) &&
           operation->difference.table <= INT64_MAX;
}

static const char *path_of(const restoring *r, size_t which)
{
    return r->operands->path(&r->operands->items[which], r->operands->inputs);
}

static int fail_block(const restoring *r, uint64_t number, const char *why, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: block %ju is damaged: %s", path_of(r, WFS_DIFFERENCE_FILE),
                    (uintmax_t)(r->decoder->operation.difference.first_block + number), why);
}

static int read_file(const restoring *r, uint64_t offset, void *to, size_t length, wfs_error *error)
{
    const wfs_operand *file = &r->operands->items[WFS_DIFFERENCE_FILE];
    if (!wfs_within(offset, length, file->size))
        return fail_block(r, r->first, "it lies past the end of the file", error);
    return r->operands->read(file, r->operands->inputs, offset, to, length, error);
}

static int read_batch(restoring *r, uint64_t first, size_t count, wfs_error *error)
{
    uint64_t entry = r->decoder->operation.difference.table + first * sizeof(uint64_t);
    r->first = first;
    WFS_TRY(read_file(r, entry, r->offsets, (count + 1) * sizeof(uint64_t), error));
    for (size_t i = 0; i < count; i++)
        if (!wfs_block_size_is_possible(r->offsets[i + 1] - r->offsets[i]))
            return fail_block(r, first + i, "its offset is impossible", error);
    size_t size = r->offsets[count] - r->offsets[0];
    free(r->blocks);
    if (!(r->blocks = malloc(size + WFS_BLOCK_ROOM - WFS_MAX_BLOCK)))
        return wfs_fail_memory(error);
    memset(r->blocks + size, 0, WFS_BLOCK_ROOM - WFS_MAX_BLOCK);
    return read_file(r, r->offsets[0], r->blocks, size, error);
}

static const uint8_t *block_of(const restoring *r, uint64_t number)
{
    return r->blocks + (r->offsets[number - r->first] - r->offsets[0]);
}

/* Reads the LENGTH bytes of the base for block NUMBER. If it is wanted whole, those of the batch's
 * next blocks of changes come too, since many short reads of one file hold each other up. */
static int read_base(restoring *r, uint64_t number, uint8_t *to, size_t length, wfs_error *error)
{
    if (number < r->based)
        return 0;
    uint64_t most = to == r->edge ? 0 : wfs_min(r->whole, r->first + BATCH);
    for (r->based = number + 1; r->based < most && wfs_block_is_changes(block_of(r, r->based));
         r->based++)
        length += WFS_BLOCK;
    return r->operands->read(&r->operands->items[WFS_DIFFERENCE_BASE], r->operands->inputs,
                             number * WFS_BLOCK, to, length, error);
}

/* Gives COUNT bytes from SKIP in block NUMBER, which is in the batch. */
static int restore_block(restoring *r, uint64_t number, size_t skip, uint8_t *to, size_t count,
                         wfs_error *error)
{
    const wfs_operands *operands = r->operands;
    const uint64_t *bounds = r->offsets + (number - r->first);
    const uint8_t *block = block_of(r, number);
    size_t length = wfs_min(r->decoder->operation.size - number * WFS_BLOCK, WFS_BLOCK);
    uint64_t seed = r->decoder->operation.difference.salt + number + 1;
    bool uses_base = operands->count > WFS_DIFFERENCE_BASE && wfs_block_is_changes(block);
    const char *why = (uses_base ? wfs_changes_check
                                 : wfs_block_check)(block, bounds[1] - bounds[0], seed, length);
    if (why)
        return fail_block(r, number, why, error);
    if (!uses_base) {
        wfs_block_unpack(block, length, skip, to, count);
        return 0;
    }
    if (count < length && !r->edge && !(r->edge = malloc(WFS_BLOCK)))
        return wfs_fail_memory(error);
    uint8_t *bytes = count < length ? r->edge : to;
    WFS_TRY(read_base(r, number, bytes, length, error));
    if (!wfs_changes_apply(block, bytes, length))
        return wfs_fail(error, EIO,
                        "%s: its base %s is not the one that it was packed against; put the path "
                        "of that one into " WFS_BASE_FILE,
                        path_of(r, WFS_DIFFERENCE_FILE), path_of(r, WFS_DIFFERENCE_BASE));
    if (count < length)
        memcpy(to, bytes + skip, count);
    return 0;
}

static int restore(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset,
                   void *to, size_t length, wfs_error *error)
{
    WFS_AUTO(restoring) r = {decoder, operands, .whole = (offset + length) / WFS_BLOCK};
    uint64_t end = wfs_packed_blocks(offset + length);
    for (size_t done = 0, n; done < length; done += n) {
        uint64_t number = (offset + done) / WFS_BLOCK;
        size_t skip = (offset + done) % WFS_BLOCK;
        if (!done || number == r.first + BATCH)
            WFS_TRY(read_batch(&r, number, wfs_min(end - number, BATCH), error));
        n = wfs_min(WFS_BLOCK - skip, length - done);
        WFS_TRY(restore_block(&r, number, skip, (uint8_t *)to + done, n, error));
    }
    return 0;
}

const wfs_operation_rules wfs_difference_rules = {is_sound, restore,
                                                  .max_operands = WFS_DIFFERENCE_OPERANDS};
