#include "format/onnx/tensor.h"

#include <limits.h>

#include "decode/encoding.h"

#define MAX_NAME_BYTES (256 * WFS_MIB)

/* TensorProto's fields. */
enum {
    DIMS = 1,
    DATA_TYPE = 2,
    SEGMENT = 3,
    FLOAT_DATA = 4,
    INT32_DATA = 5,
    INT64_DATA = 7,
    NAME = 8,
    RAW_DATA = 9,
    DOUBLE_DATA = 10,
    UINT64_DATA = 11,
    EXTERNAL_DATA = 13,
    DATA_LOCATION = 14,
};
#define STRING_TYPE 8

typedef struct onnx_type {
    wfs_dtype dtype;
    uint8_t field; /* that holds its values where they are not raw; 0 if they cannot be used */
    uint8_t bits;
    const char *name; /* if we have no dtype for it, or its elements may not fill whole bytes */
} onnx_type;

static const onnx_type types[] = {
    [1] = {WFS_DTYPE_F32, FLOAT_DATA, 32},
    [2] = {WFS_DTYPE_U8, INT32_DATA, 8},
    [3] = {WFS_DTYPE_I8, INT32_DATA, 8},
    [4] = {WFS_DTYPE_U16, INT32_DATA, 16},
    [5] = {WFS_DTYPE_I16, INT32_DATA, 16},
    [6] = {WFS_DTYPE_I32, INT32_DATA, 32},
    [7] = {WFS_DTYPE_I64, INT64_DATA, 64},
    [9] = {WFS_DTYPE_BOOL, INT32_DATA, 8},
    [10] = {WFS_DTYPE_F16, INT32_DATA, 16},
    [11] = {WFS_DTYPE_F64, DOUBLE_DATA, 64},
    [12] = {WFS_DTYPE_U32, UINT64_DATA, 32},
    [13] = {WFS_DTYPE_U64, UINT64_DATA, 64},
    [14] = {WFS_DTYPE_C64, FLOAT_DATA, 64},
    [15] = {WFS_DTYPE_C128, DOUBLE_DATA, 128},
    [16] = {WFS_DTYPE_BF16, INT32_DATA, 16},
    [17] = {WFS_DTYPE_F8_E4M3, INT32_DATA, 8},
    [18] = {WFS_DTYPE_F8_E4M3FNUZ, INT32_DATA, 8},
    [19] = {WFS_DTYPE_F8_E5M2, INT32_DATA, 8},
    [20] = {WFS_DTYPE_F8_E5M2FNUZ, INT32_DATA, 8},
    [21] = {WFS_DTYPE_UNKNOWN, INT32_DATA, 4, "UINT4"},
    [22] = {WFS_DTYPE_UNKNOWN, INT32_DATA, 4, "INT4"},
    [23] = {WFS_DTYPE_F4, INT32_DATA, 4, "FLOAT4E2M1"},
    [24] = {WFS_DTYPE_F8_E8M0, INT32_DATA, 8},
    [25] = {WFS_DTYPE_UNKNOWN, INT32_DATA, 2, "UINT2"},
    [26] = {WFS_DTYPE_UNKNOWN, INT32_DATA, 2, "INT2"},
    [27] = {WFS_DTYPE_F6_E2M3, 0, 6, "FLOAT6E2M3"},
    [28] = {WFS_DTYPE_F6_E3M2, 0, 6, "FLOAT6E3M2"},
};

typedef struct tensor {
    uint64_t shape[WFS_MAX_RANK + 1];
    size_t rank;
    uint64_t type;
    bool is_segment;
    bool is_external; /* its file's name is then the model's `location` */
    uint64_t offset;
    uint64_t length; /* UINT64_MAX if not given */
    bool has_bad_number;
    wfs_field raw;
    wfs_onnx_run values;
} tensor;

#define fail_tensor(onnx, ...)                                                                     \
    wfs_builder_fail_tensor((onnx)->file.builder, name_of(onnx), (onnx)->file.error, __VA_ARGS__)

static wfs_slice name_of(const wfs_onnx *onnx)
{
    return (wfs_slice){onnx->name.data ? onnx->name.data : "", onnx->name.length};
}

void wfs_onnx_run_add(wfs_onnx_run *run, const wfs_field *field)
{
    if (!run->count++)
        run->first = *field;
    else
        run->is_scattered |= field->tag_at != run->end || field->type == WFS_WIRE_BYTES ||
                             !wfs_field_is(field, run->first.number, run->first.type);
    run->end = field->end;
}

int wfs_onnx_read_pair(wfs_onnx *onnx, const wfs_field *pair, size_t limit)
{
    wfs_field none = {0};
    WFS_TRY(wfs_protobuf_string(&onnx->file, &none, 0, &onnx->key));
    WFS_TRY(wfs_protobuf_string(&onnx->file, &none, 0, &onnx->value));
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, pair, &f);)
        if (f.type == WFS_WIRE_BYTES && f.number <= 2)
            WFS_TRY(wfs_protobuf_string(&onnx->file, &f, limit,
                                        f.number == 1 ? &onnx->key : &onnx->value));
    return onnx->file.result;
}

int wfs_onnx_read_name(wfs_onnx *onnx, const wfs_field *message)
{
    wfs_field name = {0};
    for (wfs_field f = {0}; !name.number && wfs_protobuf_next(&onnx->file, message, &f);)
        if (wfs_field_is(&f, NAME, WFS_WIRE_BYTES))
            name = f;
    WFS_TRY(onnx->file.result);
    return wfs_protobuf_string(&onnx->file, &name, WFS_MAX_NAME + 1, &onnx->name);
}

static int read_external(wfs_onnx *onnx, const wfs_field *pair, tensor *t)
{
    WFS_TRY(wfs_onnx_read_pair(onnx, pair, PATH_MAX));
    const char *key = onnx->key.data;
    if (strcmp(key, "location") == 0) {
        wfs_text_reset(&onnx->location);
        wfs_text_add(&onnx->location, onnx->value.data, onnx->value.length);
    } else if (strcmp(key, "offset") == 0 || strcmp(key, "length") == 0) {
        char *end;
        errno = 0;
        long long number = strtoll(onnx->value.data, &end, 10);
        t->has_bad_number |= errno || *end || end == onnx->value.data || number < 0;
        *(*key == 'o' ? &t->offset : &t->length) = (uint64_t)number;
    }
    if (onnx->location.failed)
        return wfs_fail_memory(onnx->file.error);
    return 0;
}

static int read_fields(wfs_onnx *onnx, const wfs_field *message, tensor *t)
{
    wfs_text_reset(&onnx->location);
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, message, &f);) {
        for (wfs_field n = {0}; f.number == DIMS && t->rank <= WFS_MAX_RANK &&
                                wfs_protobuf_next_number(&onnx->file, &f, &n);)
            t->shape[t->rank++] = n.value;
        t->is_segment |= f.number == SEGMENT;
        if (wfs_field_is(&f, DATA_TYPE, WFS_WIRE_VARINT))
            t->type = f.value;
        else if (wfs_field_is(&f, DATA_LOCATION, WFS_WIRE_VARINT))
            t->is_external = f.value == 1;
        else if (wfs_field_is(&f, RAW_DATA, WFS_WIRE_BYTES))
            t->raw = f;
        else if (wfs_field_is(&f, EXTERNAL_DATA, WFS_WIRE_BYTES))
            WFS_TRY(read_external(onnx, &f, t));
        else if (f.number == FLOAT_DATA || f.number == INT32_DATA || f.number == INT64_DATA ||
                 f.number == DOUBLE_DATA || f.number == UINT64_DATA)
            wfs_onnx_run_add(&t->values, &f);
    }
    return onnx->file.result;
}

int wfs_onnx_leave_out(wfs_onnx *onnx, const char *reason)
{
    return onnx->companions ? 0
                            : wfs_builder_leave_out(onnx->file.builder, name_of(onnx),
                                                    onnx->file.error, "%s", reason);
}

static int describe(wfs_onnx *onnx, wfs_tensor_spec *spec)
{
    *spec = (wfs_tensor_spec){name_of(onnx), onnx->naming, onnx->part_of};
    if (onnx->name.failed)
        return wfs_fail_memory(onnx->file.error);
    if ((onnx->name_bytes += onnx->name.length) > MAX_NAME_BYTES)
        return wfs_builder_fail(onnx->file.builder, onnx->file.error,
                                "the tensors' names are over the limit of %s",
                                WFS_SIZE(MAX_NAME_BYTES));
    return 0;
}

static int fail_size(wfs_onnx *onnx, const wfs_tensor_spec *spec, uint64_t stored)
{
    return fail_tensor(onnx, "its shape takes %ju bytes, which %ju stored ones do not fit",
                       (uintmax_t)spec->size, (uintmax_t)stored);
}

/* Whether RUN, which CODING describes, can hold SIZE bytes of values. */
static bool run_fits(const wfs_onnx_run *run, const wfs_coding *coding, uint64_t size)
{
    const wfs_field *first = &run->first;
    bool is_varint = coding->encoding == WFS_ENCODING_VARINTS;
    uint64_t count = size / coding->width;
    if (first->type == WFS_WIRE_BYTES && is_varint)
        return count <= coding->length && coding->length / WFS_MAX_ENCODED <= count;
    if (first->type == WFS_WIRE_BYTES)
        return coding->length == size;
    if (run->count != count)
        return false;
    if (is_varint)
        return first->type == WFS_WIRE_VARINT;
    return first->type != WFS_WIRE_VARINT && first->end - first->start == coding->width;
}

/* Each value of RUN gives WIDTH bytes of the tensor. */
static int add_run(wfs_onnx *onnx, const wfs_tensor_spec *spec, const wfs_onnx_run *run,
                   bool is_varint, uint16_t width)
{
    if (run->is_scattered)
        return wfs_onnx_leave_out(onnx, "its values lie in several stretches");
    const wfs_field *first = &run->first;
    bool is_packed = first->type == WFS_WIRE_BYTES;
    wfs_coding coding = {is_varint ? WFS_ENCODING_VARINTS : WFS_ENCODING_FIELDS, width,
                         .tag = is_packed ? 0 : (uint16_t)(first->number << 3 | first->type),
                         .offset = is_packed ? first->start : first->tag_at};
    coding.length = run->end - coding.offset;
    if (!run_fits(run, &coding, spec->size))
        return fail_size(onnx, spec, coding.length);
    wfs_extent file = wfs_region_of_file(onnx->file.builder->source).extent;
    wfs_decoder decoder =
        wfs_decoder_new(is_packed && !is_varint ? (wfs_extent){coding.offset, spec->size}
                                                : wfs_extent_coded(file, coding, spec->size),
                        spec->dtype);
    return wfs_builder_decoded(onnx->file.builder, *spec, &decoder, onnx->file.error);
}

int wfs_onnx_add_numbers(wfs_onnx *onnx, const wfs_onnx_run *run, wfs_dtype dtype, bool is_scalar)
{
    wfs_builder *builder = onnx->file.builder;
    wfs_tensor_spec spec;
    if (onnx->companions)
        return 0;
    WFS_TRY(describe(onnx, &spec));
    uint16_t width = (uint16_t)wfs_dtype_describe(dtype)->block_bytes;
    uint64_t count = is_scalar ? 1 : run->count;
    if (run->first.type == WFS_WIRE_BYTES && !is_scalar) {
        count = dtype == WFS_DTYPE_F32 ? (run->first.end - run->first.start) / width : 0;
        for (wfs_field n = {0};
             dtype != WFS_DTYPE_F32 && wfs_protobuf_next_number(&onnx->file, &run->first, &n);)
            count++;
        WFS_TRY(onnx->file.result);
    }
    spec.dtype = dtype;
    spec.shape = &count;
    spec.rank = !is_scalar;
    spec.size = count * width;
    spec.source_offset = run->first.start;
    if (!is_scalar && count)
        return add_run(onnx, &spec, run, dtype != WFS_DTYPE_F32, width);
    wfs_decoder decoder = wfs_decoder_new(wfs_extent_constant(run->first.value, spec.size), dtype);
    return wfs_builder_decoded(builder, spec, &decoder, onnx->file.error);
}

static int add_external(wfs_onnx *onnx, const tensor *t, wfs_tensor_spec *spec)
{
    wfs_builder *builder = onnx->file.builder;
    uint32_t source =
        wfs_builder_companion(builder, (wfs_slice){onnx->location.data, onnx->location.length});
    if (source == WFS_ABSENT)
        return fail_tensor(onnx, "its data is in another file, which is looked for only where the "
                                 "model's name ends in .onnx");
    if (t->has_bad_number)
        return fail_tensor(onnx, "the offset or the length of its external data is no number");
    if (t->length != UINT64_MAX && t->length != spec->size)
        return fail_size(onnx, spec, t->length);
    spec->source_offset = t->offset;
    return wfs_builder_tensor_in(builder, source, spec, onnx->file.error);
}

static int add_data(wfs_onnx *onnx, const tensor *t, const onnx_type *type, wfs_tensor_spec *spec)
{
    if (t->is_external)
        return add_external(onnx, t, spec);
    if (t->raw.number && t->raw.end - t->raw.start != spec->size)
        return fail_size(onnx, spec, t->raw.end - t->raw.start);
    spec->source_offset = t->raw.start;
    if (t->raw.number || !spec->size)
        return wfs_builder_tensor(onnx->file.builder, spec, onnx->file.error);
    if (!t->values.count)
        return wfs_onnx_leave_out(onnx, "it holds no data");
    if (t->values.first.number != type->field)
        return wfs_onnx_leave_out(onnx, "its values are not stored as its type's are");
    if (type->field == FLOAT_DATA)
        return add_run(onnx, spec, &t->values, false, sizeof(float));
    if (type->field == DOUBLE_DATA)
        return add_run(onnx, spec, &t->values, false, sizeof(double));
    return add_run(onnx, spec, &t->values, true, (uint16_t)wfs_divide_up(type->bits, 8));
}

int wfs_onnx_add_tensor(wfs_onnx *onnx, const wfs_field *message)
{
    tensor t = {.length = UINT64_MAX};
    WFS_TRY(read_fields(onnx, message, &t));
    if (t.is_external && !onnx->location.length)
        return fail_tensor(onnx, "its external data has no location");
    if (onnx->companions && t.is_external)
        return wfs_index_add(onnx->companions,
                             (wfs_slice){onnx->location.data, onnx->location.length},
                             wfs_source_path(onnx->file.builder->source), onnx->file.error);
    if (onnx->companions)
        return 0;
    const onnx_type *type = &types[t.type < WFS_COUNT(types) ? t.type : 0];
    if (t.type == STRING_TYPE)
        return wfs_onnx_leave_out(onnx, WFS_ONNX_STRINGS);
    if (t.is_segment)
        return wfs_onnx_leave_out(onnx, "it is cut into segments");
    if (!type->bits)
        return wfs_onnx_leave_out(onnx, "its type is unknown");
    wfs_tensor_spec spec;
    WFS_TRY(describe(onnx, &spec));
    spec.shape = t.shape;
    spec.rank = t.rank;
    uint64_t elements;
    uint64_t bits;
    if (!wfs_shape_elements(t.shape, t.rank, &elements) ||
        __builtin_mul_overflow(elements, type->bits, &bits))
        return fail_tensor(onnx, "its shape is negative, or overflows");
    spec.size = wfs_divide_up(bits, 8);
    spec.dtype = bits % 8 ? WFS_DTYPE_UNKNOWN : type->dtype;
    spec.dtype_name = wfs_slice_of(type->name ? type->name : "");
    return add_data(onnx, &t, type, &spec);
}
