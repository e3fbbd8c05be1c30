/* Writes GGUF. A value that a GGUF gave is copied as it stands there; any other is made from its
 * JSON, in the type of the value that it replaces if there was one. */
#include <math.h>

#include "format/gguf/types.h"
#include "format/gguf/usable.h"
#include "format/io/json_scan.h"
#include "format/writer.h"

#define VERSION 3
/* In place of the type of an array's elements, where they may choose it. */
#define ANY_TYPE WFS_GGUF_TYPES
#define NO_TENSOR_TYPE UINT32_MAX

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
    if (json_is_real(value))
        return WFS_GGUF_F32;
    if (json_is_boolean(value))
        return WFS_GGUF_BOOL;
    if (json_is_array(value))
        return WFS_GGUF_ARRAY;
    return WFS_GGUF_STRING;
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
    double number = json_number_value(value);
    const char *text = json_string_value(value);
    char *end = NULL;
    if (text)
        number = strtod(text, &end);
    float single = (float)number;
    if (type == WFS_GGUF_F32)
        wfs_text_add(out, &single, sizeof(single));
    else
        wfs_text_add(out, &number, sizeof(number));
    /* Only NaN and the infinities are spelt as strings. */
    if (text)
        return !isfinite(number) && !*end && !strpbrk(text, "0123456789");
    return json_is_number(value) && (type == WFS_GGUF_F64 || isfinite(single));
}

static bool add_integer(wfs_text *out, const json_t *value, wfs_gguf_type type)
{
    int64_t number = json_integer_value(value);
    unsigned bits = 8U * wfs_gguf_sizes[type] - wfs_gguf_is_signed(type);
    add_number(out, (uint64_t)number, wfs_gguf_sizes[type]);
    if (!json_is_integer(value) || (number < 0 && !wfs_gguf_is_signed(type)))
        return false;
    int64_t magnitude = number < 0 ? ~number : number;
    return bits >= 63 || magnitude >> bits == 0;
}

/* False if VALUE is not of TYPE. ELEMENT may be ANY_TYPE. */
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
    if (element == ANY_TYPE)
        element = element_type(value);
    add_number(out, element, sizeof(uint32_t));
    add_number(out, json_array_size(value), sizeof(uint64_t));
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_value(out, json_array_get(value, i), element, ANY_TYPE))
            return false;
    return json_is_array(value);
}

/* Appends the type and the value. Returns why it cannot, or NULL. */
static const char *encode(wfs_text *out, const wfs_metadatum *datum)
{
    WFS_AUTOPTR(json_t) value = NULL;
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    if (wfs_json_load(wfs_slice_of(datum->json), flags, &value, NULL, NULL) < 0)
        return "out of memory";
    const wfs_typed_value *typed = &datum->typed;
    wfs_gguf_type type = typed->is_typed ? typed->type : usual_type(value, false);
    add_number(out, type, sizeof(uint32_t));
    /* A big-endian file may hold a number that is too large for jansson. */
    if (!value && type == WFS_GGUF_U64) {
        add_number(out, strtoull(datum->json, NULL, 10), sizeof(uint64_t));
        return NULL;
    }
    if (add_value(out, value, type, typed->is_typed ? typed->element : ANY_TYPE))
        return NULL;
    if (typed->is_typed)
        return "the value does not fit the type that this key has; set it to null first to give "
               "it another";
    return "GGUF holds only numbers, booleans, strings, and lists of one of those";
}

static bool is_alignment(const wfs_metadatum *datum)
{
    return strcmp(datum->key, WFS_GGUF_ALIGNMENT_KEY) == 0;
}

static bool is_valid_alignment(const char *json)
{
    char *end;
    uint64_t number = strtoull(json, &end, 10);
    return !*end && number > 0 && number <= INT32_MAX && (number & (number - 1)) == 0;
}

static const char *refuses_metadatum(const wfs_metadatum *datum)
{
    WFS_AUTO(wfs_text) ignored = {0};
    if (datum->typed.length)
        return NULL;
    if (is_alignment(datum) && !is_valid_alignment(datum->json))
        return "the alignment is a power of two";
    return encode(&ignored, datum);
}

static uint32_t type_of(const wfs_manifest_tensor *stored)
{
    const char *name = stored->info.dtype;
    if (stored->dtype) {
        const uint8_t *found = memchr(wfs_ggml_types, stored->dtype, sizeof(wfs_ggml_types));
        return found ? (uint32_t)(found - wfs_ggml_types) : NO_TENSOR_TYPE;
    }
    /* The name of a type that weightfs does not know ends in its number. */
    if (wfs_slice_starts(wfs_slice_of(name), WFS_GGUF_UNKNOWN_TYPE))
        return (uint32_t)strtoul(name + strlen(WFS_GGUF_UNKNOWN_TYPE), NULL, 10);
    return NO_TENSOR_TYPE;
}

static bool has_dtype(const wfs_manifest_tensor *stored)
{
    return type_of(stored) != NO_TENSOR_TYPE;
}

static int add_pair(wfs_text *out, const wfs_manifest *manifest, const wfs_metadatum *datum,
                    wfs_error *error)
{
    const wfs_typed_value *typed = &datum->typed;
    add_string(out, datum->key, datum->key_length);
    /* refuses_metadatum has passed it, so only memory can be lacking. */
    if (!typed->length)
        return encode(out, datum) ? wfs_fail_memory(error) : 0;
    char *room = wfs_text_extend(out, typed->length);
    if (!room)
        return wfs_fail_memory(error);
    return wfs_source_read(manifest->sources[typed->source], typed->offset, room, typed->length,
                           error);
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
    bool has_splits = span.total > 1 || manifest->shard_count > 1;
    for (size_t i = 0; i < manifest->metadata_count; i++) {
        const wfs_metadatum *datum = &manifest->metadata[i];
        if (is_alignment(datum))
            *alignment = strtoull(datum->json, NULL, 10);
        else if (span.number > 0 || (has_splits && wfs_gguf_is_split_key(datum->key)))
            continue;
        WFS_TRY(add_pair(out, manifest, datum, error));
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

/* GGUF lists the axes from the innermost out. */
static void add_tensor(wfs_text *out, const wfs_manifest_tensor *stored, uint64_t offset)
{
    const wfs_tensor *tensor = &stored->info;
    add_string(out, tensor->name, tensor->name_length);
    add_number(out, tensor->rank, sizeof(uint32_t));
    for (size_t axis = tensor->rank; axis-- > 0;)
        add_number(out, tensor->shape[axis], sizeof(uint64_t));
    add_number(out, type_of(stored), sizeof(uint32_t));
    add_number(out, offset, sizeof(uint64_t));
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
        add_tensor(&header, &manifest->tensors[i], offset);
        offset += wfs_round_up(manifest->tensors[i].info.size, alignment);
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
