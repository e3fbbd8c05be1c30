/* Reads safetensors: a length, that much JSON, then the data, which starts wherever that ends.
 * The file may be packed. */
#include <jansson.h>

#include "base/size.h"
#include "format/io/json_scan.h"
#include "format/io/stream.h"
#include "format/reader.h"
#include "format/safetensors/based.h"
#include "format/safetensors/header.h"

/* A metadata value that is not a string is shown as JSON up to this size, else as its text. */
#define MAX_STRUCTURED_VALUE WFS_MIB

typedef struct parsing {
    wfs_builder *builder;
    wfs_scanner scanner;
    uint64_t data_start;
    wfs_extent file;
    wfs_text name; /* scratch for the scanner, like the next two */
    wfs_text key;
    wfs_text value;
} parsing;

typedef struct entry {
    wfs_slice dtype;
    uint64_t shape[WFS_MAX_RANK + 1];
    size_t rank;
    uint64_t offsets[3];
    size_t offset_count;
    unsigned seen;
} entry;

#define warn_irregular(builder, ...)                                                               \
    ((builder)->manifest->irregular = true, wfs_builder_warn((builder), __VA_ARGS__))

static void parsing_clear(parsing *p)
{
    wfs_text_clear(&p->name);
    wfs_text_clear(&p->key);
    wfs_text_clear(&p->value);
}

static bool recognises(const wfs_head *head)
{
    if (head->length < WFS_SAFETENSORS_LENGTH_FIELD)
        return false;
    if (wfs_head_starts(head, WFS_PACKED_MAGIC, WFS_SAFETENSORS_LENGTH_FIELD))
        return true;
    uint64_t length = wfs_number_at(head->bytes, WFS_SAFETENSORS_LENGTH_FIELD, false);
    wfs_scanner scanner = wfs_scan((const char *)head->bytes + WFS_SAFETENSORS_LENGTH_FIELD,
                                   head->length - WFS_SAFETENSORS_LENGTH_FIELD);
    if (wfs_scan_peek(&scanner) == '{')
        return length >= 2 && length <= UINT32_MAX;
    return scanner.at == scanner.end && length >= 2 && length <= WFS_SAFETENSORS_MAX_HEADER;
}

static int fail_syntax(const parsing *p, const wfs_slice *tensor, wfs_error *error)
{
    if (p->scanner.lacks_memory)
        return wfs_fail_memory(error);
    size_t at = WFS_SAFETENSORS_LENGTH_FIELD + (size_t)(p->scanner.at - p->scanner.start);
    if (tensor)
        return wfs_builder_fail(p->builder, error, "tensor %.*s: %s at byte %zu of the header",
                                WFS_SLICE_ARGS(*tensor), p->scanner.problem, at);
    return wfs_builder_fail(p->builder, error, "the header is damaged: %s at byte %zu",
                            p->scanner.problem, at);
}

/* What jansson cannot hold becomes a string. */
static void add_structured(wfs_text *json, wfs_slice raw)
{
    WFS_AUTOPTR(json_t) value = NULL;
    if (raw.length <= MAX_STRUCTURED_VALUE &&
        wfs_json_load(raw, JSON_DECODE_ANY | JSON_ALLOW_NUL, &value, NULL, NULL) < 0)
        json->failed = true;
    if (!value) {
        wfs_text_json(json, raw.bytes, raw.length);
        return;
    }
    WFS_AUTOFREE char *dumped =
        json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_ENSURE_ASCII);
    json->failed |= !dumped;
    wfs_json_add_dumped(json, dumped);
}

static int read_metadatum(parsing *p, wfs_slice key, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_slice value;
    bool is_string = wfs_scan_peek(&p->scanner) == '"';
    if (is_string ? !wfs_scan_string(&p->scanner, &value, &p->value)
                  : !wfs_scan_skip(&p->scanner, &value))
        return fail_syntax(p, NULL, error);
    if (is_string) {
        wfs_text_json(&json, value.bytes, value.length);
    } else {
        warn_irregular(p->builder, "some metadata values are not strings");
        add_structured(&json, value);
    }
    if (json.failed)
        return wfs_fail_memory(error);
    return wfs_builder_metadata(p->builder, key, json.data, error);
}

static int read_metadata(parsing *p, wfs_error *error)
{
    wfs_slice slice;
    if (wfs_scan_peek(&p->scanner) != '{') {
        if (wfs_scan_skip(&p->scanner, &slice) && !wfs_slice_is(slice, "null"))
            warn_irregular(p->builder, "__metadata__ is not an object, and is left out");
        return 0;
    }
    wfs_scan_open(&p->scanner, '{');
    while (wfs_scan_member(&p->scanner, &slice, &p->key))
        WFS_TRY(read_metadatum(p, slice, error));
    return 0;
}

/* Keeps the first ROOM numbers, so that a list which is too long shows as ROOM. */
static size_t read_numbers(wfs_scanner *scanner, uint64_t *numbers, size_t room)
{
    size_t count = 0;
    uint64_t number;
    wfs_scan_open(scanner, '[');
    while (wfs_scan_element(scanner) && wfs_scan_unsigned(scanner, &number))
        if (count < room)
            numbers[count++] = number;
    return count;
}

static int read_entry(parsing *p, wfs_slice name, entry *e, wfs_error *error)
{
    static const char *const fields[] = {"dtype", "shape", "data_offsets"};
    wfs_slice key;
    wfs_scan_open(&p->scanner, '{');
    while (wfs_scan_member(&p->scanner, &key, &p->key)) {
        size_t field = 0;
        while (field < WFS_COUNT(fields) && !wfs_slice_is(key, fields[field]))
            field++;
        if (field == WFS_COUNT(fields)) {
            wfs_scan_skip(&p->scanner, NULL);
            continue;
        }
        if (e->seen & 1u << field)
            return wfs_builder_fail_tensor(p->builder, name, error, "%s is given twice",
                                           fields[field]);
        e->seen |= 1u << field;
        if (field == 0)
            wfs_scan_string(&p->scanner, &e->dtype, &p->value);
        else if (field == 1)
            e->rank = read_numbers(&p->scanner, e->shape, WFS_COUNT(e->shape));
        else
            e->offset_count = read_numbers(&p->scanner, e->offsets, WFS_COUNT(e->offsets));
    }
    if (p->scanner.problem)
        return fail_syntax(p, &name, error);
    for (size_t field = 0; field < WFS_COUNT(fields); field++)
        if (!(e->seen & 1u << field))
            return wfs_builder_fail_tensor(p->builder, name, error, "it has no %s", fields[field]);
    return 0;
}

static int check_size(const wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error)
{
    if (spec->dtype == WFS_DTYPE_UNKNOWN || spec->rank > WFS_MAX_RANK)
        return 0;
    uint64_t size;
    int result = wfs_dtype_size(spec->dtype, spec->shape, spec->rank, &size);
    if (result < 0)
        return wfs_builder_fail_tensor(builder, spec->name, error, "its %s",
                                       result == -EINVAL ? "elements do not fill whole bytes"
                                                         : "shape overflows");
    if (size != spec->size)
        return wfs_builder_fail_tensor(builder, spec->name, error,
                                       "its shape and dtype need %ju bytes, but it has %ju",
                                       (uintmax_t)size, (uintmax_t)spec->size);
    return 0;
}

/* A tensor past the end of the file is only noted in END, so that the failure can give the size of
 * the whole file. */
static int read_tensor(parsing *p, wfs_slice name, uint64_t *end, wfs_error *error)
{
    entry e = {0};
    WFS_TRY(read_entry(p, name, &e, error));
    if (e.offset_count != 2 || e.offsets[0] > e.offsets[1])
        return wfs_builder_fail_tensor(p->builder, name, error,
                                       "data_offsets is not a start and a later end");
    if (!wfs_within(p->data_start, e.offsets[1], INT64_MAX))
        return wfs_builder_fail_tensor(p->builder, name, error, "its offset overflows");
    wfs_tensor_spec spec = {.name = name,
                            .dtype = wfs_dtype_find(e.dtype.bytes, e.dtype.length),
                            .dtype_name = e.dtype,
                            .shape = e.shape,
                            .rank = e.rank,
                            .size = e.offsets[1] - e.offsets[0],
                            .source_offset = p->data_start + e.offsets[0]};
    WFS_TRY(check_size(p->builder, &spec, error));
    *end = wfs_max(*end, p->data_start + e.offsets[1]);
    wfs_decoder decoder;
    if (!wfs_extent_is_plain(&p->file)) {
        decoder =
            wfs_decoder_new(wfs_extent_part(p->file, spec.source_offset, spec.size), spec.dtype);
        spec.decoder = &decoder;
    }
    if (*end > p->file.size)
        return 0;
    return wfs_builder_tensor(p->builder, &spec, error);
}

static int read_header(parsing *p, wfs_error *error)
{
    uint64_t end = p->data_start;
    wfs_slice name;
    wfs_scan_open(&p->scanner, '{');
    while (wfs_scan_member(&p->scanner, &name, &p->name)) {
        if (wfs_slice_is(name, "__metadata__"))
            WFS_TRY(read_metadata(p, error));
        else
            WFS_TRY(read_tensor(p, name, &end, error));
    }
    while (!p->scanner.problem && p->scanner.at < p->scanner.end) {
        if (wfs_scan_peek(&p->scanner)) {
            p->scanner.problem = "there is more text after the end";
        } else if (p->scanner.at < p->scanner.end) {
            if (p->scanner.at[-1])
                warn_irregular(p->builder, "the header is padded with NUL bytes");
            p->scanner.at++;
        }
    }
    if (p->scanner.problem)
        return fail_syntax(p, NULL, error);
    if (end > p->file.size)
        return wfs_builder_truncated(p->builder, end, error);
    return 0;
}

static int check_extents(const parsing *p, size_t first, wfs_error *error)
{
    wfs_builder *builder = p->builder;
    wfs_manifest *manifest = builder->manifest;
    wfs_builder_sort(builder, first);
    const char *previous = "";
    uint64_t end = p->data_start;
    for (size_t i = first; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if (stored->source_offset < end && stored->info.size)
            return wfs_builder_fail(builder, error, "tensor %s overlaps tensor %s",
                                    stored->info.name, previous);
        if (stored->source_offset != end)
            warn_irregular(builder, "%s",
                           stored->source_offset > end ? "there are holes between the tensors"
                                                       : "an empty tensor lies inside another");
        if (stored->source_offset >= end) {
            end = stored->source_offset + stored->info.size;
            previous = stored->info.name;
        }
    }
    if (end < p->file.size)
        warn_irregular(builder, "%ju trailing bytes belong to no tensor",
                       (uintmax_t)(p->file.size - end));
    return 0;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    char field[WFS_SAFETENSORS_LENGTH_FIELD];
    memcpy(field, builder->head->bytes, sizeof(field));
    wfs_extent file = {.size = wfs_source_size(builder->source)};
    wfs_extent start = file; /* which holds the header */
    WFS_AUTO(wfs_difference) difference = {0};
    if (memcmp(field, WFS_PACKED_MAGIC, sizeof(field)) == 0) {
        WFS_TRY(wfs_packed_open_any(builder->source, &difference, &start, error));
        file = start;
        file.size = difference.count ? difference.size : start.size;
        if (file.size < sizeof(field))
            return wfs_builder_fail(builder, error, "what is packed in it is not safetensors");
        WFS_TRY(wfs_extent_read(&start, builder->source, 0, field, sizeof(field), error));
    }
    uint64_t length = wfs_number_at(field, WFS_SAFETENSORS_LENGTH_FIELD, false);
    if (length > WFS_SAFETENSORS_MAX_HEADER)
        return wfs_builder_fail(builder, error, "a header of %ju bytes is over the limit of %d",
                                (uintmax_t)length, WFS_SAFETENSORS_MAX_HEADER);
    if (WFS_SAFETENSORS_LENGTH_FIELD + length > file.size)
        return wfs_builder_truncated(builder, WFS_SAFETENSORS_LENGTH_FIELD + length, error);
    WFS_AUTOFREE char *text = malloc(length);
    if (!text)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_extent_read(&start, builder->source, WFS_SAFETENSORS_LENGTH_FIELD, text, length,
                            error));

    size_t first = builder->manifest->tensor_count;
    WFS_AUTO(parsing) p = {builder, wfs_scan(text, length), WFS_SAFETENSORS_LENGTH_FIELD + length,
                           file};
    WFS_TRY(read_header(&p, error));
    WFS_TRY(check_extents(&p, first, error));
    return difference.count ? wfs_difference_describe(builder, &difference, first, error) : 0;
}

const wfs_reader wfs_safetensors_reader = {"safetensors", recognises, read_file};
