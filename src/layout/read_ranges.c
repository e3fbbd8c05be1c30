/* Fills a window of a layout. Every byte that weightfs copies comes through here. */
#include <assert.h>
#include <string.h>

#include "decode/packed/packed.h"
#include "layout/layout.h"
#include "os/pages.h"
#include "os/prefetch_mark.h"

/* Ranges in one system call. */
#define RUN_PARTS 256

/* The largest direct read: disks are no faster with more, and each reading thread keeps one. */
#define MAX_DIRECT_READ WFS_HUGE_PAGE

/* Below this, read-ahead serves neighbouring reads better than O_DIRECT does. */
#define MIN_DIRECT_READ (64 * WFS_KIB)

/* How far a file is taken to be cached once a part was. Asking for each small read would have all
 * readers meet in the address space's lock. */
#define CACHED_STRETCH (32 * WFS_MIB)

/* Bytes that follow one another in a file, and the places that they go to. */
typedef struct run {
    wfs_source *source;
    uint64_t from;
    uint64_t length;
    size_t count;
    struct iovec parts[RUN_PARTS];
} run;

void wfs_reading_clear(wfs_reading *reading)
{
    wfs_pages_free(reading->bounce, reading->bounce_size);
    reading->bounce = NULL;
    reading->bounce_size = 0;
}

static bool reserve_bounce(wfs_reading *reading, uint64_t length)
{
    size_t wanted =
        wfs_min(wfs_round_up(length, WFS_DIRECT_ALIGNMENT) + WFS_DIRECT_ALIGNMENT, MAX_DIRECT_READ);
    /* A huge page is one segment for the disk. Hundreds of small ones would split the request. */
    if (wanted > MAX_DIRECT_READ / 2)
        wanted = MAX_DIRECT_READ;
    if (reading->bounce_size < wanted) {
        wfs_reading_clear(reading);
        reading->bounce = wfs_pages_new(wanted);
        reading->bounce_size = reading->bounce ? wanted : 0;
    }
    return reading->bounce != NULL;
}

/* -ENOTSUP if the file has to be read buffered after all. */
static int read_direct(const run *r, wfs_reading *reading, wfs_error *error)
{
    if (!reserve_bounce(reading, r->length))
        return -ENOTSUP;
    const struct iovec *part = r->parts;
    size_t filled = 0;
    for (uint64_t at = r->from, end = r->from + r->length; at < end;) {
        uint64_t start = at - at % WFS_DIRECT_ALIGNMENT;
        uint64_t stop = wfs_min(end, start + reading->bounce_size);
        WFS_TRY(wfs_source_read_direct(r->source, start, reading->bounce, stop - start, error));
        while (at < stop) {
            assert(part < r->parts + r->count);
            size_t n = wfs_min(part->iov_len - filled, stop - at);
            memcpy((char *)part->iov_base + filled, reading->bounce + (at - start), n);
            at += n;
            filled = (filled + n) % part->iov_len;
            part += filled == 0;
        }
    }
    reading->direct_bytes += r->length;
    return 0;
}

static bool wants_direct(wfs_source *source, uint64_t from, uint64_t length, wfs_reading *reading)
{
    if (!reading || wfs_source_descriptor(source) < 0)
        return false;
    if (reading->io != WFS_IO_AUTO)
        return reading->io == WFS_IO_DIRECT;
    if (length < MIN_DIRECT_READ ||
        (reading->cached == source && from - reading->cached_from < CACHED_STRETCH))
        return false;
    reading->cached = wfs_source_is_cached(source, from, length) ? source : NULL;
    reading->cached_from = from;
    return !reading->cached && !wfs_has_prefetch_mark(wfs_source_descriptor(source));
}

_Static_assert(WFS_PACKED_BATCH *WFS_BLOCK_ROOM + 2 * (size_t)WFS_DIRECT_ALIGNMENT <=
                   MAX_DIRECT_READ,
               "a batch of blocks is one read");

/* Packed blocks that are not cached are decoded out of the bounce buffer. */
static int fetch_packed(void *context, wfs_source *source, uint64_t offset, size_t length,
                        const uint8_t **bytes, wfs_error *error)
{
    wfs_reading *reading = context;
    size_t skip = offset % WFS_DIRECT_ALIGNMENT;
    if (!wants_direct(source, offset, length, reading) ||
        !reserve_bounce(reading, length + WFS_BLOCK_ROOM - WFS_MAX_BLOCK))
        return 0;
    int result =
        wfs_source_read_direct(source, offset - skip, reading->bounce, skip + length, error);
    if (result == 0) {
        *bytes = (const uint8_t *)reading->bounce + skip;
        reading->direct_bytes += length;
    }
    return result == -ENOTSUP ? 0 : result;
}

static int flush(run *r, wfs_reading *reading, wfs_error *error)
{
    if (!r->count)
        return 0;
    WFS_TRY(wfs_source_hold(r->source, error));
    int result = -ENOTSUP;
    if (wants_direct(r->source, r->from, r->length, reading))
        result = read_direct(r, reading, error);
    if (result == -ENOTSUP)
        result = wfs_source_readv(r->source, r->from, r->parts, r->count, error);
    wfs_source_release(r->source);
    r->count = 0;
    return result;
}

static int extend(run *r, wfs_source *source, uint64_t from, struct iovec part,
                  wfs_reading *reading, wfs_error *error)
{
    if (r->count && (r->count == RUN_PARTS || r->source != source || r->from + r->length != from))
        WFS_TRY(flush(r, reading, error));
    if (!r->count) {
        r->source = source;
        r->from = from;
        r->length = 0;
    }
    r->parts[r->count++] = part;
    r->length += part.iov_len;
    return 0;
}

static void fill_gap(char *to, size_t length, const wfs_reading *reading)
{
    if (length && !(reading && reading->zeroed))
        memset(to, 0, length);
}

int wfs_read_ranges(const wfs_layout *layout, uint64_t offset, void *to, size_t length,
                    wfs_reading *reading, wfs_error *error)
{
    if (!wfs_within(offset, length, layout->length))
        return wfs_fail(error, EINVAL, "%zu bytes at %ju pass the end, at %ju", length,
                        (uintmax_t)offset, (uintmax_t)layout->length);
    if (!length)
        return 0;
    char *out = to;
    uint64_t end = offset + length;
    uint64_t at = offset;
    if (at < layout->header_length) {
        at = wfs_min(end, layout->header_length);
        memcpy(out, layout->header + offset, at - offset);
    }

    run pending;
    pending.count = 0;
    WFS_AUTO(wfs_unpacker) unpacker = {fetch_packed, reading};
    wfs_inputs inputs = wfs_layout_inputs(layout);
    inputs.unpacker = &unpacker;
    for (size_t i = wfs_layout_seek(layout, at); i < layout->range_count; i++) {
        const wfs_range *range = &layout->ranges[i];
        uint64_t start = wfs_max(at, range->offset);
        if (start >= end)
            break;
        fill_gap(out + (at - offset), start - at, reading);
        at = wfs_min(end, range->offset + range->length);

        wfs_source *source = layout->sources[range->source];
        uint64_t from = range->from + (start - range->offset);
        struct iovec part = {out + (start - offset), at - start};
        if (range->decoder == WFS_PLAIN)
            WFS_TRY(extend(&pending, source, from, part, reading, error));
        else
            WFS_TRY(wfs_decoder_read(&layout->decoders[range->decoder], &inputs, source, from,
                                     part.iov_base, part.iov_len, error));
    }
    fill_gap(out + (at - offset), end - at, reading);
    return flush(&pending, reading, error);
}
