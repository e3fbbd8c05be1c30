#include "format/pytorch/view.h"

typedef struct known_type {
    const char *name;    /* torch.NAME */
    const char *storage; /* torch.STORAGE, where it has a class of its own */
    wfs_dtype dtype;
    uint32_t unit; /* for those that we have no dtype for */
} known_type;

static const known_type types[] = {
    {"float32", "FloatStorage", WFS_DTYPE_F32},
    {"bfloat16", "BFloat16Storage", WFS_DTYPE_BF16},
    {"float16", "HalfStorage", WFS_DTYPE_F16},
    {"float64", "DoubleStorage", WFS_DTYPE_F64},
    {"int64", "LongStorage", WFS_DTYPE_I64},
    {"int32", "IntStorage", WFS_DTYPE_I32},
    {"int16", "ShortStorage", WFS_DTYPE_I16},
    {"int8", "CharStorage", WFS_DTYPE_I8},
    {"uint8", "ByteStorage", WFS_DTYPE_U8},
    {"uint8", "UntypedStorage", WFS_DTYPE_U8},
    {"bool", "BoolStorage", WFS_DTYPE_BOOL},
    {"complex64", "ComplexFloatStorage", WFS_DTYPE_C64},
    {"complex128", "ComplexDoubleStorage", WFS_DTYPE_C128},
    {"qint8", "QInt8Storage", WFS_DTYPE_I8},
    {"quint8", "QUInt8Storage", WFS_DTYPE_U8},
    {"qint32", "QInt32Storage", WFS_DTYPE_I32},
    {"quint4x2", "QUInt4x2Storage", WFS_DTYPE_U8},
    {"quint2x4", "QUInt2x4Storage", WFS_DTYPE_U8},
    {"uint16", NULL, WFS_DTYPE_U16},
    {"uint32", NULL, WFS_DTYPE_U32},
    {"uint64", NULL, WFS_DTYPE_U64},
    {"float8_e4m3fn", NULL, WFS_DTYPE_F8_E4M3},
    {"float8_e5m2", NULL, WFS_DTYPE_F8_E5M2},
    {"float8_e4m3fnuz", NULL, WFS_DTYPE_F8_E4M3FNUZ},
    {"float8_e5m2fnuz", NULL, WFS_DTYPE_F8_E5M2FNUZ},
    {"float8_e8m0fnu", NULL, WFS_DTYPE_F8_E8M0},
    {"float4_e2m1fn_x2", NULL, WFS_DTYPE_F4},
    {"complex32", NULL, WFS_DTYPE_UNKNOWN, 4},
    {"bits16", NULL, WFS_DTYPE_UNKNOWN, 2},
    {"bits8", NULL, WFS_DTYPE_UNKNOWN, 1},
};

static wfs_torch_type find_type(wfs_slice name, bool by_storage)
{
    name.length = wfs_min(name.length, WFS_MAX_DTYPE_NAME);
    for (const known_type *type = types; type < types + WFS_COUNT(types); type++) {
        const char *known = by_storage ? type->storage : type->name;
        if (known && wfs_slice_is(name, known))
            return (wfs_torch_type){wfs_slice_of(known), type->dtype,
                                    type->dtype ? wfs_dtype_describe(type->dtype)->block_bytes
                                                : type->unit};
    }
    return (wfs_torch_type){name};
}

wfs_torch_type wfs_torch_dtype(wfs_slice name)
{
    return find_type(name, false);
}

wfs_torch_type wfs_torch_storage_type(wfs_slice name)
{
    return find_type(name, true);
}

/* The elements from the storage's start to the end of the last one that the view touches. */
static bool measure_reach(const wfs_torch_view *v, uint64_t *reach)
{
    bool overflow = __builtin_add_overflow(v->offset, 1, reach);
    for (size_t i = 0; i < v->rank; i++) {
        uint64_t length;
        overflow |= __builtin_mul_overflow(v->shape[i] - 1, v->strides[i], &length) ||
                    __builtin_add_overflow(*reach, length, reach);
    }
    return !overflow;
}

static void warn_of_conversion(wfs_builder *builder, const wfs_tensor_spec *spec)
{
    if (wfs_dtype_in_safetensors(spec->dtype) || builder->warned_dtypes[spec->dtype])
        return;
    builder->warned_dtypes[spec->dtype] = true;
    wfs_builder_warn(builder,
                     "safetensors lacks the dtype of tensors such as %.*s, so a model that has "
                     "them is not converted under aligned/",
                     WFS_SLICE_ARGS(spec->name));
}

static int add(wfs_builder *builder, wfs_torch_view *v, wfs_tensor_spec *spec,
               const wfs_decoder *decoder, wfs_error *error)
{
    wfs_spec_set_torch_shape(spec, v->shape);
    warn_of_conversion(builder, spec);
    return wfs_builder_decoded(builder, *spec, decoder, error);
}

int wfs_torch_add_view(wfs_builder *builder, wfs_torch_view *v, wfs_tensor_spec spec,
                       wfs_error *error)
{
    spec.dtype = v->type.dtype;
    spec.dtype_name = v->type.name;
    spec.shape = v->shape;
    spec.rank = v->rank;
    wfs_decoder decoder = wfs_decoder_new(v->storage.extent, spec.dtype);
    uint64_t stored = v->storage.size;
    uint64_t elements;
    uint64_t reach = 0;
    if (!wfs_shape_elements(v->shape, v->rank, &elements) ||
        (elements && !measure_reach(v, &reach)))
        return wfs_builder_fail_tensor(builder, spec.name, error, "its shape or strides overflow");
    if (!elements)
        return add(builder, v, &spec, &decoder, error);

    /* A dtype that we do not know shows its size only in a tensor that is its whole storage. */
    uint32_t unit = v->type.unit;
    if (!unit && reach == elements && stored % elements == 0 && stored / elements <= 16)
        unit = (uint32_t)(stored / elements);
    if (!unit)
        return wfs_builder_leave_out(builder, spec.name, error,
                                     "the size of an element of %.*s is unknown",
                                     WFS_SLICE_ARGS(v->type.name));
    if (reach > stored / unit)
        return wfs_builder_fail_tensor(
            builder, spec.name, error, "it needs %ju elements of storage %.*s, which has %ju",
            (uintmax_t)reach, WFS_SLICE_ARGS(v->key), (uintmax_t)(stored / unit));
    if (__builtin_mul_overflow(elements, unit, &spec.size))
        return wfs_builder_fail_tensor(builder, spec.name, error, "its size overflows");
    decoder.unit = unit;
    decoder.stored.start = v->storage.start + v->offset * unit;
    if ((v->big_endian && !wfs_decoder_set_big_endian(&decoder)) ||
        !wfs_decoder_set_signs(&decoder, v->conjugate, v->negate))
        return wfs_builder_leave_out(builder, spec.name, error,
                                     "big-endian or negated %.*s cannot be decoded",
                                     WFS_SLICE_ARGS(v->type.name));
    WFS_TRY(wfs_builder_strides(builder, &spec, v->strides, &decoder, error));
    return add(builder, v, &spec, &decoder, error);
}
