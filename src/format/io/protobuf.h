/* Steps through the fields of a protobuf message in a file.
 *
 * A library would decode a message into memory. What is wanted here is where its fields lie, with
 * the large ones passed over unread. */
#pragma once

#include "format/builder.h"
#include "format/io/stream.h"

typedef enum wfs_wire_type {
    WFS_WIRE_VARINT = 0,
    WFS_WIRE_FIXED64 = 1,
    WFS_WIRE_BYTES = 2,
    WFS_WIRE_FIXED32 = 5,
} wfs_wire_type;

typedef struct wfs_field {
    uint64_t number;
    wfs_wire_type type;
    uint64_t value; /* unless it is bytes */
    uint64_t tag_at;
    uint64_t start; /* of what follows the tag and any length */
    uint64_t end;
} wfs_field;

/* Borrows the builder, whose source it reads, and owns the stream. Once `result` is an error,
 * nothing more is read. */
typedef struct wfs_protobuf {
    wfs_builder *builder;
    wfs_stream stream;
    uint64_t fields;
    int result;
    wfs_error *error;
} wfs_protobuf;

/* Reads the field at the start of BYTES, which are at OFFSET. False if it is cut off or invalid. */
bool wfs_field_at(const uint8_t *bytes, size_t length, uint64_t offset, wfs_field *field);
/* Moves FIELD to the next one of MESSAGE, or to the first if it is zero. False at the end. */
bool wfs_protobuf_next(wfs_protobuf *file, const wfs_field *message, wfs_field *field);
/* The same for the numbers of a repeated field, which may be packed or a single one. */
bool wfs_protobuf_next_number(wfs_protobuf *file, const wfs_field *repeated, wfs_field *number);
/* Replaces TEXT with the bytes of FIELD, or with the first LIMIT of them. */
int wfs_protobuf_string(wfs_protobuf *file, const wfs_field *field, size_t limit, wfs_text *text);

static inline bool wfs_field_is(const wfs_field *field, uint64_t number, wfs_wire_type type)
{
    return field->number == number && field->type == type;
}
