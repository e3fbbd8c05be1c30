/* A layout is everything that weightfs serves: a header, ranges of source files, zeros between.
 *
 * It owns its header and decoders, and a reference to each source. Once built it is only read, by
 * any number of threads. Zero is an empty layout. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/hash.h"
#include "decode/decoder.h"
#include "source/source.h"

#define WFS_PLAIN UINT32_MAX

/* A range is compared and sent as its bytes. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
typedef struct wfs_range {
    uint64_t offset; /* in the layout */
    uint64_t length;
    uint64_t from; /* in the file, or in the decoder's output */
    uint32_t source;
    uint32_t decoder; /* or WFS_PLAIN */
} wfs_range;
#pragma GCC diagnostic pop

typedef struct wfs_layout {
    uint64_t length;
    char *header; /* literal bytes at offset 0 */
    size_t header_length;
    wfs_range *ranges; /* in increasing order of offset, none empty */
    size_t range_count;
    wfs_source **sources;
    size_t source_count;
    size_t held_count; /* the first sources, which wfs_layout_hold holds */
    wfs_decoder *decoders;
    size_t decoder_count;
    wfs_operand *operands;
    size_t operand_count;
    wfs_table by_source; /* each one's number, by its stamp; empty while there are few */
    /* For whoever builds it: what the last decoder with operands was made from, and where those
     * start. Many pieces of one tensor then share them. */
    const void *last_origin;
    uint64_t last_first_operand;
} wfs_layout;

void wfs_layout_clear(wfs_layout *layout);

/* Starts an empty layout with HEADER, a malloc'd block that it takes over. */
void wfs_layout_set_header(wfs_layout *layout, char *header, size_t length);
/* Appends LENGTH bytes at OFFSET, which is not before the present end; DECODER may be NULL. */
int wfs_layout_add(wfs_layout *layout, uint64_t offset, wfs_source *source,
                   const wfs_decoder *decoder, uint64_t from, uint64_t length, wfs_error *error);

/* The same for a range whose source and decoder are listed, but it leaves `length` to the caller.
 * False when memory runs out. */
bool wfs_layout_append(wfs_layout *layout, const wfs_range *range);

static inline bool wfs_range_only_unpacks(const wfs_layout *layout, const wfs_range *range)
{
    return range->decoder != WFS_PLAIN &&
           wfs_decoder_only_unpacks(&layout->decoders[range->decoder]);
}

/* The number of SOURCE in the layout, which lists it if it is new. False when memory runs out. */
bool wfs_layout_list_source(wfs_layout *layout, wfs_source *source, uint32_t *number);
wfs_inputs wfs_layout_inputs(const wfs_layout *layout);

/* Keeps the sources open until the layout is cleared, as far as descriptors can be spared. */
int wfs_layout_hold(wfs_layout *layout, wfs_error *error);
/* Tells the held sources what a read of these bytes will need. It may read a packed file's table.
 */
int wfs_layout_announce(const wfs_layout *layout, uint64_t offset, uint64_t length,
                        wfs_error *error);
/* The first range that ends after OFFSET, or range_count. */
size_t wfs_layout_seek(const wfs_layout *layout, uint64_t offset);

typedef enum wfs_io {
    WFS_IO_AUTO, /* buffered where the pages are cached, direct elsewhere */
    WFS_IO_BUFFERED,
    WFS_IO_DIRECT,
} wfs_io;

/* One thread's way of reading, and what it keeps between calls. */
typedef struct wfs_reading {
    wfs_io io;
    bool zeroed; /* the destination is known to be zero, so gaps need not be written */
    uint64_t direct_bytes;
    char *bounce; /* the aligned buffer that direct reads go through */
    size_t bounce_size;
    const wfs_source *cached; /* a file found in the page cache, and trusted to be up to... */
    uint64_t cached_from;     /* ...a little way past this offset */
} wfs_reading;

void wfs_reading_clear(wfs_reading *reading);

/* Fills TO with the LENGTH bytes at OFFSET in the layout. READING may be NULL for buffered reads.
 * Success means that every source was still the version that the layout was built from. */
int wfs_read_ranges(const wfs_layout *layout, uint64_t offset, void *to, size_t length,
                    wfs_reading *reading, wfs_error *error);
