#include "core/decode/packed.h"

#include <string.h>

/* Blocks that follow one another in a file. */
typedef struct batch {
    wfs_source *source;
    uint64_t first;
    size_t count;
    uint64_t offsets[WFS_PACKED_BATCH + 1];
    const uint8_t *bytes; /* of them all, if they have been fetched */
} batch;

static int fail_truncated(const wfs_source *source, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: truncated after %ju bytes; copy it again",
                    wfs_source_path(source), (uintmax_t)wfs_source_size(source));
}

int wfs_packed_open(wfs_source *source, wfs_extent *original, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    wfs_packed_head head;
    uint64_t end;
    if (wfs_source_size(source) < sizeof(head))
        return fail_truncated(source, error);
    WFS_TRY(wfs_source_read(source, 0, &head, sizeof(head), error));
    if (memcmp(head.magic, WFS_PACKED_MAGIC, sizeof(head.magic)) != 0)
        return wfs_fail(error, EIO, "%s: not a packed file, or its start is damaged", path);
    if (head.version != WFS_PACKED_VERSION)
        return wfs_fail(error, EIO,
                        "%s: its version is %ju, and this weightfs reads only %d; upgrade it", path,
                        (uintmax_t)head.version, WFS_PACKED_VERSION);
    if (head.size != ~head.inverted || head.size > INT64_MAX)
        return wfs_fail(error, EIO, "%s: its head is damaged", path);
    uint64_t last = wfs_packed_entry(wfs_packed_blocks(head.size));
    if (!wfs_within(last, sizeof(end), wfs_source_size(source)))
        return fail_truncated(source, error);
    WFS_TRY(wfs_source_read(source, last, &end, sizeof(end), error));
    if (end > wfs_source_size(source))
        return fail_truncated(source, error);
    if (end < wfs_source_size(source))
        return wfs_fail(error, EIO, "%s: it should end after %ju bytes", path, (uintmax_t)end);
    *original = wfs_packed_original(head.size);
    return 0;
}

static int fail_block(const batch *b, uint64_t number, const char *why, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: block %ju is damaged: %s", wfs_source_path(b->source),
                    (uintmax_t)number, why);
}

static int start_batch(batch *b, uint64_t first, uint64_t end, wfs_unpacker *u, wfs_error *error)
{
    *b = (batch){b->source, first, wfs_min(end - first, WFS_PACKED_BATCH)};
    WFS_TRY(wfs_source_read(b->source, wfs_packed_entry(first), b->offsets,
                            (b->count + 1) * sizeof(uint64_t), error));
    for (size_t i = 0; i < b->count; i++) {
        uint64_t size = b->offsets[i + 1] - b->offsets[i];
        if (size > WFS_MAX_BLOCK || !wfs_within(b->offsets[i], size, wfs_source_size(b->source)))
            return fail_block(b, first + i, "its offset is impossible", error);
    }
    return u->fetch && b->count > 1
               ? u->fetch(u->context, b->source, b->offsets[0],
                          b->offsets[b->count] - b->offsets[0], &b->bytes, error)
               : 0;
}

/* Points BLOCK at number NUMBER of the batch's, once it is known to hold LENGTH bytes. */
static int get_block(const batch *b, uint64_t number, size_t length, wfs_unpacker *u,
                     const uint8_t **block, wfs_error *error)
{
    const uint64_t *bounds = b->offsets + (number - b->first);
    size_t size = bounds[1] - bounds[0];
    *block = b->bytes ? b->bytes + (bounds[0] - b->offsets[0]) : u->block;
    u->source = NULL;
    if (!b->bytes) {
        WFS_TRY(wfs_source_read(b->source, bounds[0], u->block, size, error));
        memset(u->block + size, 0, WFS_BLOCK_ROOM - WFS_MAX_BLOCK);
    }
    const char *why = wfs_block_check(*block, size, number, length);
    if (why)
        return fail_block(b, number, why, error);
    *u =
        (wfs_unpacker){u->fetch, u->context, b->bytes ? NULL : b->source, number, length, u->block};
    return 0;
}

void wfs_unpacker_clear(wfs_unpacker *unpacker)
{
    free(unpacker->block);
}

int wfs_packed_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_unpacker *unpacker, wfs_error *error)
{
    WFS_AUTO(wfs_unpacker) own = {0};
    wfs_unpacker *u = unpacker ? unpacker : &own;
    batch b = {source};
    offset += extent->coding.offset;
    if (!u->block && !(u->block = aligned_alloc(WFS_GROUP, WFS_BLOCK_ROOM)))
        return wfs_fail_memory(error);
    for (size_t done = 0, n; done < length; done += n) {
        uint64_t number = (offset + done) / WFS_BLOCK;
        size_t skip = (offset + done) % WFS_BLOCK;
        size_t holds = wfs_min(extent->coding.outer_size - number * WFS_BLOCK, WFS_BLOCK);
        const uint8_t *block = u->block;
        if (u->source != source || u->number != number || u->length != holds) {
            if (number >= b.first + b.count)
                WFS_TRY(start_batch(&b, number, wfs_packed_blocks(offset + length), u, error));
            WFS_TRY(get_block(&b, number, holds, u, &block, error));
        }
        n = wfs_min(holds - skip, length - done);
        wfs_block_unpack(block, holds, skip, (uint8_t *)to + done, n);
    }
    return 0;
}
