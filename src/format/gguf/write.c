/* Writes GGUF. A value that a GGUF gave is copied as it stands there; any other is made from its
 * JSON, in the type of the value that it replaces if there was one. */
#include <math.h>

#include "format/gguf/types.h"
#include "format/gguf/usable.h"
#include "format/io/json_scan.h"
#include "format/writer.h"

#define VERSION 3

static void add_number(wfs_text *out, uint64_t number, size_t size)
{
    wfs_text_add(out, &number, size);
}

static void add_string(wfs_text *out, const char *bytes, size_t length)
{
    add_number(out, length, sizeof(uint64_t));
    wfs_text_add(out, bytes, length);
}

/* As llama.cpp expects them: counts have 32 bits, and so do floats. */
static wfs_gguf_type usual_type(const json_t *value, bool is_element)
{
    json_int_t number = json_integer_value(value);
    if (json_is_integer(value) && !is_element && number >= 0 && number <= UINT32_MAX)
        return WFS_GGUF_U32;
    if (json_is_integer(value))
        return number >= INT32_MIN && number <= INT32_MAX ? WFS_GGUF_I32 : WFS_GGUF_I64;
    return json_is_real(value)      ? WFS_GGUF_F32
           : json_is_boolean(value) ? WFS_GGUF_BOOL
           : json_is_array(value)   ? WFS_GGUF_ARRAY
                                    : WFS_GGUF_STRING;
}

static wfs_gguf_type element_type(const json_t *array)
{
    wfs_gguf_type type = usual_type(json_array_get(array, 0), true);
    for (size_t i = 0; i < json_array_size(array); i++) {
        wfs_gguf_type other = usual_type(json_array_get(array, i), true);
        if (other == WFS_GGUF_F32 || (other == WFS_GGUF_I64 && type == WFS_GGUF_I32))
            type = other;
    }
    return type;
}

static bool add_float(wfs_text *out, const json_t *value, wfs_gguf_type type)
{
    double number =
        json_is_string(value) ? strtod(json_string_value(value), NULL) : json_number_value(value);
    float single = (float)number;
    wfs_text_add(out, type == WFS_GGUF_F32 ? (const void *)&single : &number, wfs_gguf_sizes[type]);
    /* Only NaN and the infinities are spelt as strings. */
    return json_is_number(value) ? type == WFS_GGUF_F64 || isfinite(single)
                                 : json_is_string(value) && !isfinite(number);
}

static bool add_integer(wfs_text *out, const json_t *value, wfs_gguf_type type)
{
    int64_t number = json_integer_value(value);
    unsigned bits = 8U * wfs_gguf_sizes[type] - wfs_gguf_is_signed(type);
    add_number(out, (uint64_t)number, wfs_gguf_sizes[type]);
    return json_is_integer(value) && (number >= 0 || wfs_gguf_is_signed(type)) &&
           (bits >= 63 || (number < 0 ? ~number : number) >> bits == 0);
}

/* False if VALUE is not of TYPE. ELEMENT is WFS_GGUF_TYPES if it is free. */
static bool add_value(wfs_text *out, const json_t *value, wfs_gguf_type type, wfs_gguf_type element)
{
    if (type == WFS_GGUF_F32 || type == WFS_GGUF_F64)
        return add_float(out, value, type);
    if (type == WFS_GGUF_BOOL) {
        add_number(out, json_is_true(value), 1);
        return json_is_boolean(value);
    }
    if (type == WFS_GGUF_STRING) {
        add_string(out, json_string_value(value), json_string_length(value));
        return json_is_string(value);
    }
    if (type != WFS_GGUF_ARRAY)
        return add_integer(out, value, type);
    element = element == WFS_GGUF_TYPES ? element_type(value) : element;
    add_number(out, element, sizeof(uint32_t));
    add_number(out, json_array_size(value), sizeof(uint64_t));
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_value(out, json_array_get(value, i), element, WFS_GGUF_TYPES))
            return false;
    return json_is_array(value);
}

static const char *encode(wfs_text *out, const wfs_metadatum *datum)
{
    WFS_AUTOPTR(json_t) value = json_loads(datum->json, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    const wfs_typed_value *typed = &datum->typed;
    wfs_gguf_type type = typed->is_typed ? typed->type : usual_type(value, false);
    add_number(out, type, sizeof(uint32_t));
    /* A big-endian file may hold a number that is too large for jansson. */
    if (!value && type == WFS_GGUF_U64) {
        add_number(out, strtoull(datum->json, NULL, 10), sizeof(uint64_t));
        return NULL;
    }
    if (add_value(out, value, type, typed->is_typed ? typed->element : WFS_GGUF_TYPES))
        return NULL;
    return typed->is_typed
               ? "the value does not fit the type that this key has; set it to null first to give "
                 "it another"
               : "GGUF holds only numbers, booleans, strings, and lists of one of those";
}

static uint64_t alignment_in(const wfs_metadatum *datum)
{
    return strcmp(datum->key, WFS_GGUF_ALIGNMENT_KEY) == 0 ? strtoull(datum->json, NULL, 10)
                                                           : UINT64_MAX;
}

static const char *refuses_metadatum(const wfs_metadatum *datum)
{
    WFS_AUTO(wfs_text) ignored = {0};
    uint64_t alignment = alignment_in(datum);
    if (datum->typed.length)
        return NULL;
    if (alignment != UINT64_MAX &&
        (!alignment || alignment > INT32_MAX || alignment & (alignment - 1) ||
         datum->json[strspn(datum->json, "0123456789")]))
        return "the alignment is a power of two";
    return encode(&ignored, datum);
}

/* UINT32_MAX if there is none. */
static uint32_t type_of(const wfs_manifest_tensor *stored)
{
    const char *name = stored->info.dtype;
    if (!stored->dtype)
        return wfs_slice_starts(wfs_slice_of(name), WFS_GGUF_UNKNOWN_TYPE)
                   ? (uint32_t)strtoul(name + strlen(WFS_GGUF_UNKNOWN_TYPE), NULL, 10)
                   : UINT32_MAX;
    const uint8_t *found = memchr(wfs_ggml_types, stored->dtype, sizeof(wfs_ggml_types));
    return found ? (uint32_t)(found - wfs_ggml_types) : UINT32_MAX;
}

static bool has_dtype(const wfs_manifest_tensor *stored)
{
    return type_of(stored) != UINT32_MAX;
}

static int add_pair(wfs_text *out, const wfs_manifest *manifest, const wfs_metadatum *datum,
                    wfs_error *error)
{
    const wfs_typed_value *typed = &datum->typed;
    add_string(out, datum->key, datum->key_length);
    if (!typed->length)
        return encode(out, datum) ? wfs_fail_memory(error) : 0;
    char *room = wfs_text_extend(out, typed->length);
    return room ? wfs_source_read(manifest->sources[typed->source], typed->offset, room,
                                  typed->length, error)
                : wfs_fail_memory(error);
}

static void add_count(wfs_text *out, const char *key, wfs_gguf_type type, uint64_t count)
{
    add_string(out, key, strlen(key));
    add_number(out, type, sizeof(uint32_t));
    add_number(out, count, wfs_gguf_sizes[type]);
}

/* Later splits have only what it takes to read them. */
static int add_metadata(wfs_text *out, const wfs_manifest *manifest, wfs_span span,
                        uint64_t *alignment, wfs_error *error)
{
    size_t count_at = out->length;
    uint64_t count = 0;
    add_number(out, 0, sizeof(count));
    for (const wfs_metadatum *d = manifest->metadata;
         d && d < manifest->metadata + manifest->metadata_count; d++) {
        *alignment = alignment_in(d) == UINT64_MAX ? *alignment : alignment_in(d);
        if ((span.number && alignment_in(d) == UINT64_MAX) ||
            (wfs_gguf_is_split_key(d->key) && (span.total > 1 || manifest->shard_count > 1)))
            continue;
        WFS_TRY(add_pair(out, manifest, d, error));
        count++;
    }
    if (span.total > 1) {
        add_count(out, "split.no", WFS_GGUF_U16, span.number);
        add_count(out, "split.count", WFS_GGUF_U16, span.total);
        add_count(out, "split.tensors.count", WFS_GGUF_I32, manifest->tensor_count);
        count += 3;
    }
    if (!out->failed)
        memcpy(out->data + count_at, &count, sizeof(count));
    return 0;
}

static int write_layout(const wfs_manifest *manifest, wfs_span span, wfs_layout *layout,
                        wfs_error *error)
{
    WFS_AUTO(wfs_text) header = {0};
    uint64_t alignment = WFS_GGUF_USUAL_ALIGNMENT;
    if (span.number == 0 && wfs_gguf_check_usable(manifest, error) < 0)
        return wfs_fail(error, EIO, "%s: %s", wfs_source_path(manifest->sources[0]),
                        error->message);
    wfs_text_puts(&header, WFS_GGUF_MAGIC);
    add_number(&header, VERSION, sizeof(uint32_t));
    add_number(&header, span.count, sizeof(uint64_t));
    WFS_TRY(add_metadata(&header, manifest, span, &alignment, error));
    uint64_t offset = 0;
    for (size_t i = span.first; i < span.first + span.count; i++) {
        const wfs_tensor *tensor = &manifest->tensors[i].info;
        add_string(&header, tensor->name, tensor->name_length);
        add_number(&header, tensor->rank, sizeof(uint32_t));
        for (size_t axis = tensor->rank; axis-- > 0;)
            add_number(&header, tensor->shape[axis], sizeof(uint64_t));
        add_number(&header, type_of(&manifest->tensors[i]), sizeof(uint32_t));
        add_number(&header, offset, sizeof(uint64_t));
        offset += wfs_round_up(tensor->size, alignment);
    }
    if (header.failed)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, WFS_STEAL(header.data), header.length);
    uint64_t at = wfs_round_up(layout->length, alignment);
    for (size_t i = span.first; i < span.first + span.count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if (span.offsets)
            span.offsets[i] = at;
        WFS_TRY(wfs_manifest_place(manifest, stored, 0, stored->info.size, layout, at, error));
        at += wfs_round_up(stored->info.size, alignment);
    }
    layout->length = at;
    return 0;
}

const wfs_writer wfs_gguf_writer = {"GGUF", has_dtype, NULL, refuses_metadatum, write_layout};
