/* Where bytes lie in a file, and how they are stored there. extent.h reads them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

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

/* An extent is compared and sent as its bytes. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

/* How a container encodes bytes that it cannot hold as they are, and where. */
typedef struct wfs_coding {
    uint32_t encoding;   /* a wfs_encoding; the rest is zero for WFS_ENCODING_NONE */
    uint16_t width;      /* of an element: 1, 2, 4 or 8 */
    uint16_t tag;        /* the byte before each element, or 0 for none */
    uint64_t outer_size; /* of the stored or inflated bytes, among which these lie */
    uint64_t offset;
    uint64_t length;
} wfs_coding;

/* The bytes are inflated first, and then decoded. */
typedef struct wfs_extent {
    uint64_t file_offset;
    uint64_t size;          /* in the end */
    uint64_t deflated_size; /* 0 if stored */
    uint64_t crc;           /* of the inflated bytes; 0 if unknown */
    wfs_coding coding;
} wfs_extent;

#pragma GCC diagnostic pop

/* Whether the file holds the bytes as they are. */
static inline bool wfs_extent_is_plain(const wfs_extent *extent)
{
    return !extent->deflated_size && !extent->coding.encoding;
}
