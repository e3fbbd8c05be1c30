/* Reads the fields of a GGUF header, and turns its typed metadata into JSON. */
#include <string.h>

#include "format/gguf/gguf.h"

/* The largest vocabularies make headers of about 15 MiB, with a million values. */
#define MAX_HEADER (256 * WFS_MIB)
#define MAX_JSON (128 * WFS_MIB)
#define MAX_VALUES 4000000
/* Printing one exactly is slow. In bytes, so that a double counts twice: a million token scores. */
#define MAX_FLOAT_BYTES 4000000
#define DEEPEST_ARRAY 16

static int require(const wfs_gguf *gguf, uint64_t length, wfs_error *error)
{
    if (!wfs_within(gguf->stream.at, length, MAX_HEADER))
        return wfs_builder_fail(gguf->builder, error,
                                "the header is damaged at byte %ju, or is over the limit of %s",
                                (uintmax_t)gguf->stream.at, WFS_SIZE(MAX_HEADER));
    if (length > wfs_stream_left(&gguf->stream))
        return wfs_builder_truncated(gguf->builder, gguf->stream.at + length, error);
    return 0;
}

int wfs_gguf_number(wfs_gguf *gguf, size_t size, uint64_t *number, wfs_error *error)
{
    uint8_t bytes[sizeof(*number)];
    WFS_TRY(require(gguf, size, error));
    WFS_TRY(wfs_stream_read(&gguf->stream, bytes, size, error));
    *number = wfs_number_at(bytes, size, gguf->big_endian);
    return 0;
}

int wfs_gguf_string(wfs_gguf *gguf, uint64_t limit, wfs_text *to, wfs_error *error)
{
    uint64_t length;
    WFS_TRY(wfs_gguf_number(gguf, 8, &length, error));
    if (length > limit)
        return wfs_builder_fail(gguf->builder, error,
                                "the string at byte %ju has %ju bytes, over the limit of %ju",
                                (uintmax_t)gguf->stream.at, (uintmax_t)length, (uintmax_t)limit);
    WFS_TRY(require(gguf, length, error));
    wfs_text_reset(to);
    char *bytes = wfs_text_extend(to, length);
    if (!bytes)
        return wfs_fail_memory(error);
    return wfs_stream_read(&gguf->stream, bytes, length, error);
}

static void add_scalar(wfs_text *json, wfs_gguf_type type, uint64_t bits)
{
    uint64_t sign = (uint64_t)1 << (wfs_gguf_sizes[type] * 8 - 1);
    if (type == WFS_GGUF_F32) {
        float value;
        memcpy(&value, &(uint32_t){(uint32_t)bits}, sizeof(value));
        wfs_text_real(json, value, true);
    } else if (type == WFS_GGUF_F64) {
        double value;
        memcpy(&value, &bits, sizeof(value));
        wfs_text_real(json, value, false);
    } else if (type == WFS_GGUF_BOOL) {
        wfs_text_puts(json, bits ? "true" : "false");
    } else if (wfs_gguf_is_signed(type) && bits & sign) {
        wfs_text_puts(json, "-");
        wfs_text_number(json, sign - (bits ^ sign));
    } else {
        wfs_text_number(json, bits);
    }
}

typedef struct pair {
    wfs_gguf *gguf;
    wfs_text key;
    wfs_text json;
    uint64_t json_before; /* the length of the earlier pairs' */
    uint64_t integer;     /* the value if it is one, or WFS_GGUF_UNSET */
    uint8_t element;      /* its type, if the value is an array */
} pair;

static void pair_clear(pair *p)
{
    wfs_text_clear(&p->key);
    wfs_text_clear(&p->json);
}

#define fail_pair(p, error, format, ...)                                                           \
    wfs_builder_fail((p)->gguf->builder, (error), "metadata key %.300s: " format, (p)->key.data,   \
                     ##__VA_ARGS__)

static int read_type(pair *p, uint64_t *type, wfs_error *error)
{
    WFS_TRY(wfs_gguf_number(p->gguf, 4, type, error));
    if (*type >= WFS_GGUF_TYPES)
        return fail_pair(p, error, "the type %ju is unknown", (uintmax_t)*type);
    return 0;
}

static int read_value(pair *p, wfs_gguf_type type, int depth, wfs_error *error);

static int read_array(pair *p, int depth, wfs_error *error)
{
    uint64_t type;
    uint64_t count;
    if (depth == DEEPEST_ARRAY)
        return fail_pair(p, error, "arrays nest deeper than the limit of %d", DEEPEST_ARRAY);
    WFS_TRY(read_type(p, &type, error));
    WFS_TRY(wfs_gguf_number(p->gguf, 8, &count, error));
    if (depth == 0)
        p->element = (uint8_t)type;
    if (!wfs_within(p->gguf->values, count, MAX_VALUES))
        return fail_pair(p, error, "more values in arrays than the limit of %d", MAX_VALUES);
    p->gguf->values += count;
    WFS_TRY(require(p->gguf, count * wfs_gguf_sizes[type], error));
    wfs_text_puts(&p->json, "[");
    for (uint64_t i = 0; i < count; i++) {
        wfs_text_add(&p->json, ",", i > 0);
        WFS_TRY(read_value(p, (wfs_gguf_type)type, depth + 1, error));
    }
    wfs_text_puts(&p->json, "]");
    return 0;
}

static int read_scalar(pair *p, wfs_gguf_type type, int depth, wfs_error *error)
{
    bool is_float = type == WFS_GGUF_F32 || type == WFS_GGUF_F64;
    if (is_float)
        p->gguf->float_bytes += wfs_gguf_sizes[type];
    if (p->gguf->float_bytes > MAX_FLOAT_BYTES)
        return fail_pair(p, error, "more bytes of floats than the limit of %d", MAX_FLOAT_BYTES);
    uint64_t bits;
    WFS_TRY(wfs_gguf_number(p->gguf, wfs_gguf_sizes[type], &bits, error));
    add_scalar(&p->json, type, bits);
    if (depth == 0 && !is_float && type != WFS_GGUF_BOOL)
        p->integer = bits;
    return 0;
}

static int read_value(pair *p, wfs_gguf_type type, int depth, wfs_error *error)
{
    wfs_gguf *gguf = p->gguf;
    if (type == WFS_GGUF_ARRAY)
        return read_array(p, depth, error);
    if (type == WFS_GGUF_STRING) {
        /* A byte can take six in JSON. */
        WFS_TRY(wfs_gguf_string(gguf, MAX_JSON / 4, &gguf->string, error));
        wfs_text_json(&p->json, gguf->string.data, gguf->string.length);
    } else {
        WFS_TRY(read_scalar(p, type, depth, error));
    }
    if (p->json_before + p->json.length > MAX_JSON)
        return fail_pair(p, error, "the metadata is over the limit of %s", WFS_SIZE(MAX_JSON));
    return p->json.failed ? wfs_fail_memory(error) : 0;
}

/* Where the reader keeps the value of KEY, if it is one that tells how to read the file. */
static uint64_t *setting_for(wfs_gguf *gguf, wfs_slice key)
{
    if (wfs_slice_is(key, "general.alignment"))
        return &gguf->alignment;
    if (wfs_slice_is(key, "split.no"))
        return &gguf->split_number;
    if (wfs_slice_is(key, "split.count"))
        return &gguf->split_count;
    if (wfs_slice_is(key, "split.tensors.count"))
        return &gguf->split_tensors;
    return NULL;
}

static int note_setting(pair *p, wfs_slice key, wfs_error *error)
{
    uint64_t *setting = setting_for(p->gguf, key);
    if (!setting)
        return 0;
    if (p->integer == WFS_GGUF_UNSET)
        return fail_pair(p, error, "its value is not a count");
    if (*setting != WFS_GGUF_UNSET && *setting != p->integer)
        return fail_pair(p, error, "it is given twice, with different values");
    *setting = p->integer;
    return 0;
}

int wfs_gguf_metadata(wfs_gguf *gguf, uint64_t count, wfs_error *error)
{
    if (count > WFS_MAX_METADATA)
        return wfs_builder_fail(gguf->builder, error, "more metadata keys than the limit of %d",
                                WFS_MAX_METADATA);
    WFS_AUTO(pair) p = {gguf};
    for (uint64_t i = 0; i < count; i++) {
        uint64_t type;
        p.json_before += p.json.length;
        p.integer = WFS_GGUF_UNSET;
        wfs_text_reset(&p.json);
        WFS_TRY(wfs_gguf_string(gguf, WFS_MAX_NAME, &p.key, error));
        uint64_t start = gguf->stream.at;
        WFS_TRY(read_type(&p, &type, error));
        WFS_TRY(read_value(&p, (wfs_gguf_type)type, 0, error));
        if (p.json.failed)
            return wfs_fail_memory(error);
        wfs_slice key = {p.key.data, p.key.length};
        WFS_TRY(note_setting(&p, key, error));
        size_t known = gguf->builder->manifest->metadata_count;
        wfs_typed_value typed = {.is_typed = true,
                                 .type = (uint8_t)type,
                                 .element = p.element,
                                 .source = (uint32_t)gguf->builder->shard,
                                 .offset = (uint32_t)start};
        /* A big-endian value cannot be copied as it stands. */
        if (!gguf->big_endian)
            typed.length = (uint32_t)(gguf->stream.at - start);
        WFS_TRY(wfs_builder_metadatum(
            gguf->builder, (wfs_metadatum){key.bytes, key.length, p.json.data, typed}, error));
        if (gguf->builder->shard == 0 && gguf->builder->manifest->metadata_count == known)
            wfs_builder_warn(gguf->builder, "the metadata key %.*s is repeated; the first stays",
                             WFS_SLICE_ARGS(key));
    }
    return 0;
}
