#include "decode/packed/packed.h"

#include <string.h>
#include <zlib.h>

/* Blocks that follow one another in a file. */
typedef struct batch {
    wfs_source *source;
    const wfs_extent *extent;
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

static uint64_t crc_of(const wfs_packed_head *head)
{
    return crc32(0, (const Bytef *)head, offsetof(wfs_packed_head, crc));
}

static size_t size_of(const wfs_packed_head *head)
{
    return head->version == 1 ? offsetof(wfs_packed_head, flags) : sizeof(*head);
}

wfs_packed_head wfs_packed_head_new(uint64_t size, uint64_t flags,
                                    const uint8_t digest[WFS_PACKED_DIGEST_SIZE])
{
    wfs_packed_head head = {.version = WFS_PACKED_VERSION, size, ~size, flags};
    memcpy(head.magic, WFS_PACKED_MAGIC, sizeof(head.magic));
    memcpy(head.digest, digest, sizeof(head.digest));
    head.crc = crc_of(&head);
    return head;
}

wfs_extent wfs_packed_original(const wfs_packed_head *head)
{
    wfs_extent original = {
        .size = head->size,
        .coding = {WFS_ENCODING_PACKED, .outer_size = head->size, .length = size_of(head)}};
    if (head->version > 1)
        memcpy(&original.crc, head->digest, sizeof(original.crc));
    return original;
}

bool wfs_packed_is_sound(const wfs_extent *extent, uint64_t file_size)
{
    const wfs_coding *coding = &extent->coding;
    if (coding->outer_size > INT64_MAX)
        return false;
    uint64_t table_size = (wfs_packed_blocks(coding->outer_size) + 1) * sizeof(uint64_t);
    return wfs_within(coding->offset, extent->size, coding->outer_size) &&
           wfs_within(coding->length, table_size, file_size);
}

static int read_head(wfs_source *source, wfs_packed_head *head, wfs_error *error)
{
    *head = (wfs_packed_head){0};
    if (wfs_source_size(source) < offsetof(wfs_packed_head, flags))
        return fail_truncated(source, error);
    return wfs_source_read(source, 0, head, wfs_min(sizeof(*head), wfs_source_size(source)), error);
}

static int fail_head(const wfs_source *source, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: its head is damaged", wfs_source_path(source));
}

/* What has to hold before any block can be read. */
static int check_usable(const wfs_source *source, const wfs_packed_head *head, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    if (head->version > WFS_PACKED_VERSION)
        return wfs_fail(error, EIO,
                        "%s: its version is %ju, and this weightfs reads only up to %d; upgrade it",
                        path, (uintmax_t)head->version, WFS_PACKED_VERSION);
    if (!head->version || head->size != ~head->inverted || head->size > INT64_MAX)
        return fail_head(source, error);
    if (wfs_source_size(source) < size_of(head))
        return fail_truncated(source, error);
    bool has_flags = head->version > 1 && head->flags && head->crc == crc_of(head);
    if (has_flags && head->flags == WFS_PACKED_DIFFERENCE)
        return wfs_fail(error, EIO, "%s: it is a difference, which needs its base", path);
    if (has_flags)
        return wfs_fail(error, EIO,
                        "%s: it has the flags %#jx, which this weightfs does not know; upgrade it",
                        path, (uintmax_t)head->flags);
    return 0;
}

int wfs_packed_open_damaged(wfs_source *source, wfs_extent *original, wfs_error *error)
{
    wfs_packed_head head;
    WFS_TRY(read_head(source, &head, error));
    WFS_TRY(check_usable(source, &head, error));
    *original = wfs_packed_original(&head);
    if (!wfs_packed_is_sound(original, wfs_source_size(source)))
        return fail_truncated(source, error);
    return 0;
}

/* Reads the table's last entry, at LAST. A remote source fetches the whole table in that request.
 */
static int read_end(wfs_source *source, uint64_t last, uint64_t *end, wfs_error *error)
{
    WFS_TRY(wfs_source_hold(source, error));
    wfs_source_announce(source, 0, last + sizeof(*end));
    int result = wfs_source_read(source, last, end, sizeof(*end), error);
    wfs_source_release(source);
    return result;
}

int wfs_packed_check_length(wfs_source *source, uint64_t last, wfs_error *error)
{
    uint64_t end;
    if (!wfs_within(last, sizeof(end), wfs_source_size(source)))
        return fail_truncated(source, error);
    WFS_TRY(read_end(source, last, &end, error));
    if (end > wfs_source_size(source))
        return fail_truncated(source, error);
    if (end < wfs_source_size(source))
        return wfs_fail(error, EIO, "%s: it should end after %ju bytes", wfs_source_path(source),
                        (uintmax_t)end);
    return 0;
}

int wfs_packed_open(wfs_source *source, wfs_extent *original, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    wfs_packed_head head;
    WFS_TRY(read_head(source, &head, error));
    if (memcmp(head.magic, WFS_PACKED_MAGIC, sizeof(head.magic)) != 0)
        return wfs_fail(error, EIO, "%s: not a packed file, or its start is damaged", path);
    WFS_TRY(check_usable(source, &head, error));
    if (head.version > 1 && head.crc != crc_of(&head))
        return fail_head(source, error);
    wfs_extent all = wfs_packed_original(&head);
    WFS_TRY(wfs_packed_check_length(source, wfs_packed_entry(&all, wfs_packed_blocks(head.size)),
                                    error));
    *original = all;
    return 0;
}

static int fail_block(const batch *b, uint64_t number, const char *why, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: block %ju is damaged: %s", wfs_source_path(b->source),
                    (uintmax_t)number, why);
}

static int start_batch(batch *b, uint64_t first, uint64_t end, wfs_unpacker *u, wfs_error *error)
{
    *b = (batch){b->source, b->extent, first, wfs_min(end - first, WFS_PACKED_BATCH)};
    WFS_TRY(wfs_source_read(b->source, wfs_packed_entry(b->extent, first), b->offsets,
                            (b->count + 1) * sizeof(uint64_t), error));
    for (size_t i = 0; i < b->count; i++) {
        uint64_t size = b->offsets[i + 1] - b->offsets[i];
        if (size > WFS_MAX_BLOCK || !wfs_within(b->offsets[i], size, wfs_source_size(b->source)))
            return fail_block(b, first + i, "its offset is impossible", error);
    }
    if (!u->fetch || b->count < 2)
        return 0;
    uint64_t size = b->offsets[b->count] - b->offsets[0];
    return u->fetch(u->context, b->source, b->offsets[0], size, &b->bytes, error);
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
    uint64_t seed = wfs_packed_seed(b->extent, number);
    const char *why = wfs_block_check(*block, size, seed, length);
    if (why)
        return fail_block(b, number, why, error);
    *u = (wfs_unpacker){u->fetch, u->context, b->bytes ? NULL : b->source, seed, length, u->block};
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
    batch b = {source, extent};
    offset += extent->coding.offset;
    if (!u->block && !(u->block = aligned_alloc(WFS_GROUP, WFS_BLOCK_ROOM)))
        return wfs_fail_memory(error);
    for (size_t done = 0, n; done < length; done += n) {
        uint64_t number = (offset + done) / WFS_BLOCK;
        size_t skip = (offset + done) % WFS_BLOCK;
        size_t holds = wfs_packed_length(extent, number);
        const uint8_t *block = u->block;
        if (u->source != source || u->seed != wfs_packed_seed(extent, number) ||
            u->length != holds) {
            if (number >= b.first + b.count)
                WFS_TRY(start_batch(&b, number, wfs_packed_blocks(offset + length), u, error));
            WFS_TRY(get_block(&b, number, holds, u, &block, error));
        }
        n = wfs_min(holds - skip, length - done);
        wfs_block_unpack(block, holds, skip, (uint8_t *)to + done, n);
    }
    return 0;
}
