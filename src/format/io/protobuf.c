#include "format/io/protobuf.h"

#include "decode/encoding.h"

/* A tensor and its share of a graph take a few dozen. */
#define MAX_FIELDS 128000000
/* A tag and a number. */
#define MAX_FIELD_START 20

bool wfs_field_at(const uint8_t *bytes, size_t length, uint64_t offset, wfs_field *field)
{
    uint64_t tag;
    size_t at = wfs_varint_at(bytes, length, &tag);
    *field =
        (wfs_field){tag >> 3, (wfs_wire_type)(tag & 7), .tag_at = offset, .start = offset + at};
    size_t size = 0;
    if (field->type == WFS_WIRE_FIXED64)
        size = 8;
    else if (field->type == WFS_WIRE_FIXED32)
        size = 4;
    if (!at || !field->number || size > length - at)
        return false;
    if (size)
        field->value = wfs_number_at(bytes + at, size, false);
    else if (field->type == WFS_WIRE_VARINT || field->type == WFS_WIRE_BYTES)
        size = wfs_varint_at(bytes + at, length - at, &field->value);
    field->end = field->start + size;
    if (field->type == WFS_WIRE_BYTES) {
        field->start = field->end;
        field->end += wfs_min(field->value, INT64_MAX);
    }
    return size > 0;
}

/* Returns how many bytes there were before END. */
static size_t peek(wfs_protobuf *file, uint64_t at, uint64_t end, uint8_t bytes[MAX_FIELD_START])
{
    size_t length = wfs_min(wfs_sub_sat(end, at), MAX_FIELD_START);
    file->stream.at = at;
    if (!file->result && length && file->fields++ == MAX_FIELDS)
        file->result = wfs_builder_fail(file->builder, file->error,
                                        "more fields than the limit of %d", MAX_FIELDS);
    if (!file->result)
        file->result = wfs_stream_read(&file->stream, bytes, length, file->error);
    return file->result ? 0 : length;
}

static bool fail_damaged(wfs_protobuf *file, uint64_t at)
{
    file->result = wfs_builder_fail(file->builder, file->error,
                                    "the protobuf is damaged at byte %ju", (uintmax_t)at);
    return false;
}

bool wfs_protobuf_next(wfs_protobuf *file, const wfs_field *message, wfs_field *field)
{
    uint8_t bytes[MAX_FIELD_START];
    uint64_t at = wfs_max(field->end, message->start);
    size_t length = peek(file, at, message->end, bytes);
    if (!length)
        return false;
    if (!wfs_field_at(bytes, length, at, field))
        return fail_damaged(file, at);
    if (field->end <= message->end)
        return true;
    if (message->start)
        return fail_damaged(file, at);
    file->result = wfs_builder_truncated(file->builder, field->end, file->error);
    return false;
}

bool wfs_protobuf_next_number(wfs_protobuf *file, const wfs_field *repeated, wfs_field *number)
{
    uint8_t bytes[MAX_FIELD_START];
    uint64_t at = wfs_max(number->end, repeated->start);
    size_t length = peek(file, at, repeated->end, bytes);
    number->end = at + wfs_varint_at(bytes, length, &number->value);
    return length && (number->end > at || fail_damaged(file, at));
}

int wfs_protobuf_string(wfs_protobuf *file, const wfs_field *field, size_t limit, wfs_text *text)
{
    size_t length = wfs_min(field->end - field->start, limit);
    wfs_text_reset(text);
    char *bytes = wfs_text_extend(text, length);
    file->stream.at = field->start;
    if (!bytes)
        return wfs_fail_memory(file->error);
    return wfs_stream_read(&file->stream, bytes, length, file->error);
}
