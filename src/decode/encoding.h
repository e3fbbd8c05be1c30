/* Turns the encodings of extent_type.h back into bytes. */
#pragma once

#include <stddef.h>

#include "decode/extent_type.h"

/* The most that one element takes: a tag, and a varint of 64 bits. */
#define WFS_MAX_ENCODED 11

/* How far a call has got. */
typedef struct wfs_decoded {
    size_t consumed;
    size_t produced;
} wfs_decoded;

/* Decodes whole elements until TO has no ROOM for another, or the next is cut off or invalid. */
wfs_decoded wfs_decode_elements(const wfs_coding *coding, const uint8_t *from, size_t length,
                                uint8_t *to, size_t room);
/* Reads one of protobuf's numbers and returns its length; 0 if it is cut off or too long. */
size_t wfs_varint_at(const uint8_t *from, size_t length, uint64_t *value);
