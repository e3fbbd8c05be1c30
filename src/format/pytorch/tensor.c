/* Resolves one of a pickle's calls to torch._utils._rebuild_* into a tensor's place in the file. */

#include "format/pytorch/torch.h"

/* A parameter of a subclass is three calls deep; a pickle may make the chain a cycle. */
#define MAX_WRAPPERS 8

typedef struct torch_type {
    const char *name;    /* torch.NAME */
    const char *storage; /* torch.STORAGE, where it has a class of its own */
    wfs_dtype dtype;
    uint32_t unit; /* for those that we have no dtype for */
} torch_type;

static const torch_type types[] = {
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

/* A tensor as torch describes it. */
typedef struct view {
    wfs_torch_storage storage;
    wfs_dtype dtype;
    wfs_slice dtype_name;
    uint32_t unit;
    uint64_t offset;
    uint64_t shape[WFS_MAX_RANK];
    uint64_t strides[WFS_MAX_RANK];
    size_t rank;
    bool conjugate;
    bool negate;
} view;

#define fail_tensor(torch, spec, error, format, ...)                                               \
    wfs_builder_fail((torch)->builder, (error), "tensor %.*s: " format,                            \
                     WFS_SLICE_ARGS((spec)->name), ##__VA_ARGS__)

/* The name of a global in torch or one of its modules, cut to fit a dtype's; else empty. */
static wfs_slice torch_name(const wfs_pickle *pickle, wfs_value global)
{
    wfs_slice module = wfs_py_string(pickle, wfs_py_part(pickle, global, WFS_PY_GLOBAL, 0));
    bool ours = wfs_slice_is(module, "torch") || wfs_slice_starts(module, "torch.");
    wfs_slice name =
        wfs_py_string(pickle, ours ? wfs_py_part(pickle, global, WFS_PY_GLOBAL, 1) : 0);
    return (wfs_slice){name.bytes, wfs_min(name.length, WFS_MAX_DTYPE_NAME)};
}

static uint32_t find_type(wfs_slice name, bool by_storage, wfs_dtype *dtype)
{
    for (const torch_type *type = types; type < types + WFS_COUNT(types); type++) {
        const char *known = by_storage ? type->storage : type->name;
        if (known && wfs_slice_is(name, known)) {
            *dtype = type->dtype;
            return type->dtype ? wfs_dtype_describe(type->dtype)->block_bytes : type->unit;
        }
    }
    *dtype = WFS_DTYPE_UNKNOWN;
    return 0;
}

static bool read_count(const wfs_pickle *pickle, wfs_value value, uint64_t *count)
{
    int64_t integer;
    if (!wfs_py_integer(pickle, value, &integer) || integer < 0)
        return false;
    *count = (uint64_t)integer;
    return true;
}

bool wfs_torch_storage_of(const wfs_pickle *pickle, wfs_value value, wfs_torch_storage *storage)
{
    enum {
        TAG,
        CLASS,
        KEY,
        DEVICE,
        COUNT,
        VIEW,
        FIELDS
    };
    wfs_value id[FIELDS];
    wfs_value part[3]; /* key, offset, count */
    wfs_py_unpack(pickle, wfs_py_part(pickle, value, WFS_PY_PERSISTENT, 0), id, FIELDS);
    if (!wfs_slice_is(wfs_py_string(pickle, id[TAG]), "storage"))
        return false;
    *storage = (wfs_torch_storage){.key = wfs_py_string(pickle, id[KEY]),
                                   .class_name = torch_name(pickle, id[CLASS])};
    storage->unit = find_type(storage->class_name, true, &storage->dtype);
    storage->quantised = wfs_slice_starts(storage->class_name, "Q");
    if (!read_count(pickle, id[COUNT], &storage->whole_count))
        return false;
    storage->count = storage->whole_count;
    if (wfs_py_unpack(pickle, id[VIEW], part, WFS_COUNT(part)))
        return read_count(pickle, part[1], &storage->view_offset) &&
               read_count(pickle, part[2], &storage->count);
    return true;
}

static wfs_slice called_name(const wfs_pickle *pickle, wfs_value value)
{
    return torch_name(pickle, wfs_py_part(pickle, value, WFS_PY_OBJECT, WFS_PY_CALLABLE));
}

bool wfs_torch_is_tensor(const wfs_pickle *pickle, wfs_value value)
{
    wfs_torch_storage storage;
    wfs_slice name = called_name(pickle, value);
    return wfs_slice_starts(name, "_rebuild_") || wfs_slice_is(name, "_load_from_bytes") ||
           wfs_torch_storage_of(pickle, value, &storage);
}

/* Looks through the calls that only wrap a tensor. Returns the name of the one that makes it. */
static wfs_slice unwrap(const wfs_pickle *pickle, wfs_value call, wfs_value *arguments)
{
    wfs_slice name = called_name(pickle, call);
    *arguments = wfs_py_part(pickle, call, WFS_PY_OBJECT, WFS_PY_ARGUMENTS);
    for (int depth = 0; depth < MAX_WRAPPERS; depth++) {
        wfs_value given[3];
        wfs_py_unpack(pickle, *arguments, given, WFS_COUNT(given));
        if (wfs_slice_starts(name, "_rebuild_from_type")) {
            name = torch_name(pickle, given[0]);
            *arguments = given[2];
        } else if (wfs_slice_starts(name, "_rebuild_parameter") ||
                   wfs_slice_is(name, "_rebuild_device_tensor_from_cpu_tensor")) {
            name = called_name(pickle, given[0]);
            *arguments = wfs_py_part(pickle, given[0], WFS_PY_OBJECT, WFS_PY_ARGUMENTS);
        } else {
            break;
        }
    }
    return name;
}

/* The count of a tuple of counts, WFS_MAX_RANK + 1 if it is longer, or -1 if it is none. */
static int read_counts(const wfs_pickle *pickle, wfs_value tuple, uint64_t counts[WFS_MAX_RANK])
{
    /* torch.Size pickles as a call. */
    if (wfs_slice_is(called_name(pickle, tuple), "Size"))
        wfs_py_unpack(pickle, wfs_py_part(pickle, tuple, WFS_PY_OBJECT, WFS_PY_ARGUMENTS), &tuple,
                      1);
    if (wfs_py_kind(pickle, tuple) != WFS_PY_SEQUENCE)
        return -1;
    int rank = 0;
    for (wfs_py_items i = wfs_py_iterate(pickle, tuple); wfs_py_next(&i); rank++) {
        if (rank == WFS_MAX_RANK)
            return rank + 1;
        if (!read_count(pickle, i.value, &counts[rank]))
            return -1;
    }
    return rank;
}

/* torch knows two flags, so a longer dict is not looked through. */
static void read_flags(const wfs_pickle *pickle, wfs_value metadata, view *v)
{
    wfs_py_items i = wfs_py_iterate(pickle, metadata);
    for (int seen = 0; seen < 8 && wfs_py_next(&i); seen++) {
        wfs_slice key = wfs_py_string(pickle, i.key);
        v->conjugate |= wfs_slice_is(key, "conj") && wfs_py_is_true(pickle, i.value);
        v->negate |= wfs_slice_is(key, "neg") && wfs_py_is_true(pickle, i.value);
    }
}

static int fail_unsupported(const wfs_torch *torch, const wfs_tensor_spec *spec, wfs_slice name,
                            wfs_error *error)
{
    const char *kind = wfs_slice_starts(name, "_rebuild_sparse")    ? "sparse"
                       : wfs_slice_starts(name, "_rebuild_qtensor") ? "quantised"
                       : wfs_slice_starts(name, "_rebuild_meta")    ? "meta"
                       : wfs_slice_starts(name, "_rebuild_nested")  ? "nested"
                                                                    : NULL;
    if (kind)
        return fail_tensor(torch, spec, error, "%s tensors are unsupported", kind);
    return fail_tensor(torch, spec, error, "tensors made by %.*s are unsupported",
                       WFS_SLICE_ARGS(name.length ? name : wfs_slice_of("foreign code")));
}

static int read_call(const wfs_torch *torch, wfs_value call, const wfs_tensor_spec *spec, view *v,
                     wfs_error *error)
{
    enum {
        STORAGE,
        OFFSET,
        SHAPE,
        STRIDES,
        GRAD,
        HOOKS,
        SEVENTH,
        EIGHTH,
        ARGUMENTS
    };
    const wfs_pickle *pickle = torch->pickle;
    wfs_value arguments;
    wfs_value given[ARGUMENTS];
    wfs_slice name = unwrap(pickle, call, &arguments);
    bool has_dtype = wfs_slice_is(name, "_rebuild_tensor_v3");
    if (!has_dtype && !wfs_slice_is(name, "_rebuild_tensor_v2") &&
        !wfs_slice_is(name, "_rebuild_tensor"))
        return fail_unsupported(torch, spec, name, error);
    wfs_py_unpack(pickle, arguments, given, ARGUMENTS);
    int rank = read_counts(pickle, given[SHAPE], v->shape);
    if (rank > WFS_MAX_RANK)
        return fail_tensor(torch, spec, error, "more dimensions than the limit of %d",
                           WFS_MAX_RANK);
    if (!wfs_torch_storage_of(pickle, given[STORAGE], &v->storage) || rank < 0 ||
        !read_count(pickle, given[OFFSET], &v->offset) ||
        read_counts(pickle, given[STRIDES], v->strides) != rank)
        return fail_tensor(torch, spec, error, "its storage, offset, shape or strides are damaged");
    wfs_py_node(pickle, given[STORAGE])->is_served = true;
    v->rank = (size_t)rank;
    v->dtype_name = has_dtype ? torch_name(pickle, given[SEVENTH]) : v->storage.class_name;
    v->unit = find_type(v->dtype_name, !has_dtype, &v->dtype);
    read_flags(pickle, given[has_dtype ? EIGHTH : SEVENTH], v);
    return 0;
}

/* The elements from the storage's start to the end of the last one that the view touches. */
static bool measure_reach(const view *v, uint64_t *reach)
{
    bool overflow = __builtin_add_overflow(v->offset, v->storage.view_offset, reach) ||
                    __builtin_add_overflow(*reach, 1, reach);
    for (size_t i = 0; i < v->rank; i++) {
        uint64_t length;
        overflow |= __builtin_mul_overflow(v->shape[i] - 1, v->strides[i], &length) ||
                    __builtin_add_overflow(*reach, length, reach);
    }
    return !overflow;
}

/* Sets the size of SPEC and the start of DECODER. */
static int place(const wfs_torch *torch, view *v, wfs_tensor_spec *spec, wfs_decoder *decoder,
                 wfs_error *error)
{
    uint64_t stored = decoder->extent.size;
    uint64_t elements;
    uint64_t reach = 0;
    if (!wfs_shape_elements(v->shape, v->rank, &elements) ||
        (elements && !measure_reach(v, &reach)))
        return fail_tensor(torch, spec, error, "its shape or strides overflow");
    if (!elements)
        return 0;
    /* A dtype that we do not know shows its size only in a tensor that is its whole storage. */
    if (!v->unit && reach == elements && stored % elements == 0 && stored / elements <= 16)
        v->unit = (uint32_t)(stored / elements);
    if (!v->unit)
        return fail_tensor(torch, spec, error, "a view of the unknown dtype %.*s is unsupported",
                           WFS_SLICE_ARGS(v->dtype_name));
    if (reach > stored / v->unit)
        return fail_tensor(torch, spec, error,
                           "it needs %ju elements of storage %.*s, which has %ju", (uintmax_t)reach,
                           WFS_SLICE_ARGS(v->storage.key), (uintmax_t)(stored / v->unit));
    if (__builtin_mul_overflow(elements, v->unit, &spec->size))
        return fail_tensor(torch, spec, error, "its size overflows");
    decoder->unit = v->unit;
    decoder->start = (v->offset + v->storage.view_offset) * v->unit;
    if ((torch->big_endian && !wfs_decoder_set_big_endian(decoder)) ||
        !wfs_decoder_set_signs(decoder, v->conjugate, v->negate))
        return fail_tensor(torch, spec, error, "big-endian or negated %.*s is unsupported",
                           WFS_SLICE_ARGS(v->dtype_name));
    return wfs_builder_strides(torch->builder, spec, v->strides, decoder, error);
}

static void warn_of_conversion(wfs_builder *builder, const wfs_tensor_spec *spec)
{
    if (wfs_dtype_in_safetensors(spec->dtype) || builder->warned_dtypes[spec->dtype])
        return;
    builder->warned_dtypes[spec->dtype] = true;
    wfs_builder_warn(
        builder, "a converted file leaves out tensors such as %.*s, whose dtype that format lacks",
        WFS_SLICE_ARGS(spec->name));
}

int wfs_torch_add_tensor(const wfs_torch *torch, wfs_value value, wfs_tensor_spec spec,
                         wfs_error *error)
{
    view v = {0};
    if (wfs_torch_storage_of(torch->pickle, value, &v.storage))
        v = (view){v.storage,
                   v.storage.dtype,
                   v.storage.class_name,
                   v.storage.unit,
                   .shape = {v.storage.count},
                   .strides = {1},
                   .rank = 1};
    else
        WFS_TRY(read_call(torch, value, &spec, &v, error));
    wfs_py_node(torch->pickle, value)->is_served = true;
    const wfs_extent *extent = torch->find_storage(torch->container, v.storage.key);
    if (!extent)
        return fail_tensor(torch, &spec, error, "its storage %.*s is missing",
                           WFS_SLICE_ARGS(v.storage.key));
    spec.dtype = v.dtype;
    spec.dtype_name = v.dtype_name;
    spec.shape = v.shape;
    spec.rank = v.rank;
    wfs_decoder decoder = wfs_decoder_new(*extent, v.dtype);
    WFS_TRY(place(torch, &v, &spec, &decoder, error));
    /* torch counts a pair of F4 as one element; safetensors, whose names we use, as two. */
    if (v.dtype == WFS_DTYPE_F4) {
        v.shape[v.rank ? v.rank - 1 : 0] = v.rank ? v.shape[v.rank - 1] * 2 : 2;
        spec.rank += !v.rank;
    }
    warn_of_conversion(torch->builder, &spec);
    return wfs_builder_decoded(torch->builder, spec, &decoder, error);
}
