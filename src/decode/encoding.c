#include "decode/encoding.h"

#include <string.h>

#include "base/size.h"

#define MAX_VARINT 10

size_t wfs_varint_at(const uint8_t *from, size_t length, uint64_t *value)
{
    *value = 0;
    for (size_t at = 0; at < wfs_min(length, MAX_VARINT); at++) {
        *value |= (uint64_t)(from[at] & 0x7f) << (7 * at);
        if (from[at] < 0x80)
            return at + 1;
    }
    return 0;
}

/* Half of a weight's bytes take two, at random, so the common case has no branch on which. */
static wfs_decoded from_utf8(const uint8_t *from, size_t length, uint8_t *to, size_t room)
{
    size_t at = 0;
    size_t done = 0;
    for (; done < room && at + 1 < length; done++) {
        unsigned first = from[at];
        unsigned second = from[at + 1];
        unsigned is_pair = first >> 7;
        if (is_pair & (((first & 0xfe) != 0xc2) | ((second & 0xc0) != 0x80)))
            return (wfs_decoded){at, done};
        unsigned mask = -is_pair;
        to[done] = (uint8_t)((first & ~mask) | ((first << 6 | (second & 0x3f)) & mask));
        at += 1 + is_pair;
    }
    if (done < room && at < length && from[at] < 0x80)
        to[done++] = from[at++];
    return (wfs_decoded){at, done};
}

wfs_decoded wfs_decode_elements(const wfs_coding *coding, const uint8_t *from, size_t length,
                                uint8_t *to, size_t room)
{
    if (coding->encoding == WFS_ENCODING_UTF8)
        return from_utf8(from, length, to, room);
    wfs_decoded done = {0};
    size_t width = coding->width;
    while (done.produced + width <= room && done.consumed < length &&
           (!coding->tag || from[done.consumed] == coding->tag)) {
        size_t at = done.consumed + (coding->tag != 0);
        uint64_t value;
        bool is_varint = coding->encoding == WFS_ENCODING_VARINTS;
        size_t taken = is_varint ? wfs_varint_at(from + at, length - at, &value) : width;
        if (!taken || taken > length - at)
            break;
        memcpy(to + done.produced, is_varint ? (const void *)&value : from + at, width);
        done = (wfs_decoded){at + taken, done.produced + width};
    }
    return done;
}
