/* Deflated and coded bytes can only be read from their start. So they are cut into chunks, and a
 * cursor is kept at the start of each: a chunk that has left the cache costs just itself again.
 *
 * The cache owns the chunks and the cursors. A cursor is published once, by an atomic exchange,
 * and is only copied after that, so no lock is needed here. */
#include "decode/extent.h"

#include <string.h>
#include <zlib.h>

#include "decode/encoding.h"
#include "decode/packed/packed.h"
#include "os/memory_cache.h"

/* zlib's state and its 32 KiB window. */
#define CURSOR_COST (42 * WFS_KIB)
/* Cursors then take 4% of a stream's size, and at most 42 MiB. */
#define MIN_CHUNK WFS_MIB
#define MAX_CHUNKS 1024

#define INPUT_SIZE (64 * WFS_KIB)
/* No code takes over 16 bits a byte, and a block's tables fit in the rest. */
#define INPUT_FOR(output) (2 * (output) + WFS_KIB)

#define CURSORS_PART UINT64_MAX

typedef struct cursor {
    z_stream stream; /* unused for a coding */
    uint64_t consumed;
    uint64_t produced;
    uint64_t crc;
} cursor;

/* at[N] stands at the start of chunk N once it is set, and never changes. at[0] stays NULL. */
typedef struct cursors {
    _Atomic(cursor *) at[MAX_CHUNKS];
} cursors;

typedef struct chunk {
    const wfs_extent *extent;
    wfs_source *source;
    uint64_t number;
} chunk;

static void cursor_free(cursor *c)
{
    if (c)
        inflateEnd(&c->stream);
    free(c);
}
WFS_DEFINE_AUTOPTR(cursor, cursor_free)

/* A copy of FROM, or a cursor at the start if that is NULL. */
static cursor *cursor_new(const wfs_extent *extent, cursor *from)
{
    WFS_AUTOFREE cursor *c = calloc(1, sizeof(*c));
    if (!c)
        return NULL;
    if (from)
        *c = *from;
    if (extent->coding.encoding)
        return WFS_STEAL(c);
    int result = from ? inflateCopy(&c->stream, &from->stream) : inflateInit2(&c->stream, -15);
    return result == Z_OK ? WFS_STEAL(c) : NULL;
}

static int fail_damaged(const wfs_extent *extent, wfs_source *source, const char *why,
                        wfs_error *error)
{
    uint64_t at = extent->file_offset + (extent->deflated_size ? 0 : extent->coding.offset);
    return wfs_fail(error, EIO, "%s: the %s data at byte %ju is damaged: %s",
                    wfs_source_path(source), extent->deflated_size ? "deflated" : "encoded",
                    (uintmax_t)at, why);
}

static int advance_coded(cursor *c, const wfs_extent *extent, wfs_source *source, uint8_t *to,
                         size_t length, wfs_error *error)
{
    const wfs_coding *coding = &extent->coding;
    wfs_extent outer = {extent->file_offset, coding->outer_size, extent->deflated_size,
                        extent->crc};
    size_t room = wfs_min(length * WFS_MAX_ENCODED, INPUT_SIZE);
    WFS_AUTOFREE uint8_t *input = malloc(room);
    if (!input)
        return wfs_fail_memory(error);
    for (size_t done = 0; done < length;) {
        size_t offered = wfs_min(room, coding->length - c->consumed);
        WFS_TRY(
            wfs_extent_read(&outer, source, coding->offset + c->consumed, input, offered, error));
        wfs_decoded step = wfs_decode_elements(coding, input, offered, to + done, length - done);
        if (!step.produced)
            return fail_damaged(extent, source, "a value is missing or invalid", error);
        c->consumed += step.consumed;
        done += step.produced;
    }
    c->produced += length;
    if (c->produced == extent->size && c->consumed < coding->length)
        return fail_damaged(extent, source, "it has more values than its shape", error);
    return 0;
}

static int advance_deflated(cursor *c, const wfs_extent *extent, wfs_source *source, uint8_t *to,
                            size_t length, wfs_error *error)
{
    size_t room = wfs_min(INPUT_FOR(length), INPUT_SIZE);
    WFS_AUTOFREE uint8_t *input = malloc(room);
    if (!input)
        return wfs_fail_memory(error);
    z_stream *stream = &c->stream;
    for (size_t done = 0; done < length;) {
        size_t offered = wfs_min(room, extent->deflated_size - c->consumed);
        WFS_TRY(wfs_source_read(source, extent->file_offset + c->consumed, input, offered, error));
        stream->next_in = input;
        stream->avail_in = (uInt)offered;
        stream->next_out = to + done;
        stream->avail_out = (uInt)wfs_min(length - done, WFS_GIB);
        int result = inflate(stream, Z_NO_FLUSH);
        c->consumed += offered - stream->avail_in;
        done = (size_t)(stream->next_out - to);
        if (result == Z_MEM_ERROR)
            return wfs_fail_memory(error);
        if (result != Z_OK && (result != Z_STREAM_END || done < length))
            return fail_damaged(extent, source, stream->msg ? stream->msg : "it ends early", error);
    }
    c->produced += length;
    c->crc = extent->crc ? crc32_z(c->crc, to, length) : 0;
    if (c->produced == extent->size && c->crc != extent->crc)
        return fail_damaged(extent, source, "its checksum is wrong", error);
    return 0;
}

static int advance(cursor *c, const wfs_extent *extent, wfs_source *source, uint8_t *to,
                   size_t length, wfs_error *error)
{
    if (extent->coding.encoding)
        return advance_coded(c, extent, source, to, length, error);
    return advance_deflated(c, extent, source, to, length, error);
}

static uint64_t chunk_size(const wfs_extent *extent)
{
    return wfs_round_up(wfs_divide_up(extent->size, MAX_CHUNKS), MIN_CHUNK);
}

static uint64_t chunk_length(const chunk *c)
{
    uint64_t size = chunk_size(c->extent);
    return wfs_min(size, c->extent->size - c->number * size);
}

static void clear_cursors(void *bytes)
{
    cursors *all = bytes;
    for (size_t i = 0; i < MAX_CHUNKS; i++)
        cursor_free(all->at[i]);
}

/* Decodes a chunk whose cursor is set, and sets the next one's. */
static int decode_chunk(const chunk *c, cursors *all, void *to, wfs_error *error)
{
    WFS_AUTOPTR(cursor) moving = cursor_new(c->extent, all->at[c->number]);
    if (!moving)
        return wfs_fail_memory(error);
    WFS_TRY(advance(moving, c->extent, c->source, to, chunk_length(c), error));
    cursor *unset = NULL;
    if (moving->produced < c->extent->size &&
        atomic_compare_exchange_strong(&all->at[c->number + 1], &unset, moving))
        moving = NULL;
    return 0;
}

static int get_chunk(chunk *c, wfs_cache_entry **entry, wfs_error *error);

/* Passes over an earlier chunk, leaving it in the cache. If it was there already, its cursor has
 * been dropped since, and it is decoded again. */
static int pass_chunk(chunk *c, cursors *all, wfs_error *error)
{
    WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
    WFS_TRY(get_chunk(c, &entry, error));
    if (all->at[c->number + 1])
        return 0;
    WFS_AUTOFREE void *scratch = malloc(chunk_length(c));
    if (!scratch)
        return wfs_fail_memory(error);
    return decode_chunk(c, all, scratch, error);
}

static int fill_chunk(void *context, void *bytes, wfs_error *error)
{
    const chunk *c = context;
    uint64_t count = wfs_divide_up(c->extent->size, chunk_size(c->extent));
    if (count == 1)
        return wfs_extent_read_start(c->extent, c->source, bytes, c->extent->size, error);

    wfs_recipe recipe = {c->source,       c->extent,           sizeof(*c->extent),    CURSORS_PART,
                         sizeof(cursors), count * CURSOR_COST, .clear = clear_cursors};
    WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
    WFS_TRY(wfs_cache_get(&recipe, &entry, error));
    cursors *all = wfs_cache_bytes(entry);
    for (chunk earlier = {c->extent, c->source, 0}; earlier.number < c->number; earlier.number++)
        if (!all->at[earlier.number + 1])
            WFS_TRY(pass_chunk(&earlier, all, error));
    return decode_chunk(c, all, bytes, error);
}

static int get_chunk(chunk *c, wfs_cache_entry **entry, wfs_error *error)
{
    wfs_recipe recipe = {c->source,       c->extent,          sizeof(*c->extent), c->number,
                         chunk_length(c), .fill = fill_chunk, .context = c};
    return wfs_cache_get(&recipe, entry, error);
}

int wfs_extent_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_error *error)
{
    return wfs_extent_read_with(extent, source, offset, to, length, NULL, error);
}

int wfs_extent_read_with(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                         size_t length, wfs_unpacker *unpacker, wfs_error *error)
{
    if (!wfs_within(offset, length, extent->size))
        return wfs_fail(error, EINVAL, "%s: %zu bytes at %ju pass the end of a tensor's data",
                        wfs_source_path(source), length, (uintmax_t)offset);
    if (wfs_extent_is_plain(extent))
        return wfs_source_read(source, extent->file_offset + offset, to, length, error);
    if (extent->coding.encoding == WFS_ENCODING_PACKED)
        return wfs_packed_read(extent, source, offset, to, length, unpacker, error);
    if (extent->coding.encoding == WFS_ENCODING_INLINE) {
        memcpy(to, (const char *)&extent->coding.offset + offset, length);
        return 0;
    }
    uint64_t size = chunk_size(extent);
    for (size_t done = 0, n; done < length; done += n) {
        chunk c = {extent, source, (offset + done) / size};
        uint64_t skip = (offset + done) % size;
        WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
        WFS_TRY(get_chunk(&c, &entry, error));
        n = wfs_min(length - done, size - skip);
        memcpy((char *)to + done, (char *)wfs_cache_bytes(entry) + skip, n);
    }
    return 0;
}

int wfs_extent_read_start(const wfs_extent *extent, wfs_source *source, void *to, size_t length,
                          wfs_error *error)
{
    if (wfs_extent_is_plain(extent) || extent->coding.encoding >= WFS_ENCODING_INLINE ||
        length > extent->size)
        return wfs_extent_read(extent, source, 0, to, length, error);
    WFS_AUTOPTR(cursor) c = cursor_new(extent, NULL);
    if (!c)
        return wfs_fail_memory(error);
    return advance(c, extent, source, to, length, error);
}

wfs_extent wfs_extent_coded(wfs_extent outer, wfs_coding coding, uint64_t size)
{
    outer.coding = coding;
    outer.coding.outer_size = outer.size;
    outer.size = size;
    return outer;
}

wfs_extent wfs_extent_constant(uint64_t value, uint64_t size)
{
    return (wfs_extent){.size = size, .coding = {WFS_ENCODING_INLINE, .offset = value}};
}

wfs_extent wfs_extent_part(wfs_extent whole, uint64_t offset, uint64_t size)
{
    if (whole.coding.encoding)
        whole.coding.offset += offset;
    else
        whole.file_offset += offset;
    whole.size = size;
    return whole;
}

bool wfs_extent_is_sound(const wfs_extent *extent, uint64_t file_size)
{
    const wfs_coding *coding = &extent->coding;
    if (coding->encoding == WFS_ENCODING_PACKED)
        return wfs_packed_is_sound(extent, file_size);
    if (coding->encoding >= WFS_ENCODING_INLINE)
        return coding->encoding == WFS_ENCODING_INLINE && extent->size <= sizeof(coding->offset);
    uint64_t outer = coding->encoding ? coding->outer_size : extent->size;
    uint64_t stored = extent->deflated_size ? extent->deflated_size : outer;
    if (!wfs_within(extent->file_offset, stored, file_size) || extent->size > INT64_MAX ||
        outer / WFS_MAX_EXPANSION > stored)
        return false;
    return !coding->encoding ||
           (coding->width && sizeof(uint64_t) % coding->width == 0 &&
            extent->size % coding->width == 0 && extent->size / coding->width <= coding->length &&
            wfs_within(coding->offset, coding->length, outer));
}
