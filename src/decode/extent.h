/* Bytes in a file, read at any offset however they are stored there. */
#pragma once

#include "source/source.h"

/* Deflate's own ceiling: 258 bytes from two bits. An extent that claims more is lying. */
#define WFS_MAX_EXPANSION 1032

typedef enum wfs_encoding {
    WFS_ENCODING_NONE,
    WFS_ENCODING_UTF8,    /* each byte as a character, as in a pickle of protocol 2 */
    WFS_ENCODING_VARINTS, /* each element as a number of protobuf's, of which the low bytes count */
    WFS_ENCODING_FIELDS,  /* each element as it is, behind a tag */
    WFS_ENCODING_INLINE,  /* up to 8 bytes that the parser has read: they are `offset` itself */
    /* From `offset` in the original of a packed file, which has `outer_size`. The file's head has
     * `length` bytes, and the extent's `crc` is the salt of its blocks' checksums. */
    WFS_ENCODING_PACKED,
} wfs_encoding;

/* How a container encodes bytes that it cannot hold as they are, and where. */
typedef struct wfs_coding {
    uint32_t encoding;   /* a wfs_encoding; the rest is zero for WFS_ENCODING_NONE */
    uint16_t width;      /* of an element: 1, 2, 4 or 8 */
    uint16_t tag;        /* the byte before each element, or 0 for none */
    uint64_t outer_size; /* of the stored or inflated bytes, among which these lie */
    uint64_t offset;
    uint64_t length;
} wfs_coding;

/* The bytes are inflated first, and then decoded. It has no padding, and so can be a key. */
typedef struct wfs_extent {
    uint64_t file_offset;
    uint64_t size;          /* in the end */
    uint64_t deflated_size; /* 0 if stored */
    uint64_t crc;           /* of the inflated bytes; 0 if unknown */
    wfs_coding coding;
} wfs_extent;

/* Whether the file holds the bytes as they are. */
static inline bool wfs_extent_is_plain(const wfs_extent *extent)
{
    return !extent->deflated_size && !extent->coding.encoding;
}

/* The SIZE bytes that CODING encodes in OUTER, which has no coding of its own. */
wfs_extent wfs_extent_coded(wfs_extent outer, wfs_coding coding, uint64_t size);
/* The low SIZE bytes of VALUE. */
wfs_extent wfs_extent_constant(uint64_t value, uint64_t size);
/* SIZE bytes from OFFSET in WHOLE, which is stored or packed. */
wfs_extent wfs_extent_part(wfs_extent whole, uint64_t offset, uint64_t size);
/* Whether an extent from anywhere can safely be read from a file of FILE_SIZE. */
bool wfs_extent_is_sound(const wfs_extent *extent, uint64_t file_size);

/* Bytes that can only be read from their start go through the cache. */
int wfs_extent_read(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                    size_t length, wfs_error *error);
/* The same for one of many reads. UNPACKER, which may be NULL, serves a packed extent. */
struct wfs_unpacker;
int wfs_extent_read_with(const wfs_extent *extent, wfs_source *source, uint64_t offset, void *to,
                         size_t length, struct wfs_unpacker *unpacker, wfs_error *error);
/* The first LENGTH bytes, whole elements, for a header that is read once: they are not cached. */
int wfs_extent_read_start(const wfs_extent *extent, wfs_source *source, void *to, size_t length,
                          wfs_error *error);
