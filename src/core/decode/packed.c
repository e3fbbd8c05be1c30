#include "core/decode/packed.h"

#include <string.h>

/* Blocks whose offsets are read at once. */
#define BATCH 128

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
    *original =
        (wfs_extent){.size = head.size, .coding = {WFS_SPELT_PACKED, .outer_size = head.size}};
    return 0;
}

/* BOUNDS are its offset and the next one. */
static int read_block(wfs_source *source, const uint64_t bounds[2], uint64_t number, size_t length,
                      uint8_t *block, wfs_error *error)
{
    uint64_t size = bounds[1] - bounds[0];
    const char *why = "its offset is impossible";
    if (size <= WFS_MAX_BLOCK && wfs_within(bounds[0], size, wfs_source_size(source))) {
        WFS_TRY(wfs_source_read(source, bounds[0], block, size, error));
        memset(block + size, 0, WFS_BLOCK_ROOM - WFS_MAX_BLOCK);
        why = wfs_block_check(block, size, number, length);
    }
    return why ? wfs_fail(error, EIO, "%s: block %ju is damaged: %s", wfs_source_path(source),
                          (uintmax_t)number, why)
               : 0;
}

void wfs_last_block_clear(wfs_last_block *last)
{
    free(last->bytes);
}

int wfs_packed_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_last_block *last, wfs_error *error)
{
    WFS_AUTO(wfs_last_block) own = {0};
    last = last ? last : &own;
    offset += extent->coding.offset;
    uint64_t offsets[BATCH + 1];
    uint64_t end = wfs_packed_blocks(offset + length);
    if (!last->bytes && !(last->bytes = aligned_alloc(WFS_GROUP, WFS_BLOCK_ROOM)))
        return wfs_fail_memory(error);
    for (size_t done = 0, fetched = 0, n; done < length; done += n) {
        uint64_t number = (offset + done) / WFS_BLOCK;
        size_t skip = (offset + done) % WFS_BLOCK;
        size_t holds = wfs_min(extent->coding.outer_size - number * WFS_BLOCK, WFS_BLOCK);
        if (done || last->source != source || last->number != number || last->length != holds) {
            last->source = NULL;
            if (fetched % BATCH == 0)
                WFS_TRY(wfs_source_read(source, wfs_packed_entry(number), offsets,
                                        (wfs_min(end - number, BATCH) + 1) * sizeof(uint64_t),
                                        error));
            WFS_TRY(
                read_block(source, offsets + fetched++ % BATCH, number, holds, last->bytes, error));
            *last = (wfs_last_block){source, number, holds, last->bytes};
        }
        n = wfs_min(holds - skip, length - done);
        wfs_block_unpack(last->bytes, holds, skip, (uint8_t *)to + done, n);
    }
    return 0;
}
