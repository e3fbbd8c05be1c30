#include "format/pytorch/array.h"

#include "format/numpy/descr.h"

bool wfs_pickled_array_of(const wfs_pickle *pickle, wfs_value value, wfs_pickled_array *array)
{
    wfs_slice module = wfs_py_module(pickle, value);
    wfs_slice name = wfs_py_name(pickle, value);
    bool is_jax = wfs_slice_starts(module, "jax") && wfs_slice_is(name, "_reconstruct_array");
    if (wfs_py_kind(pickle, value) != WFS_PY_OBJECT ||
        !(is_jax || wfs_slice_starts(module, "numpy")))
        return false;
    wfs_value v[7];
    wfs_py_arguments(pickle, value, v, WFS_COUNT(v));
    if (wfs_slice_is(name, "_frombuffer")) {
        *array =
            (wfs_pickled_array){.data = v[0],
                                .dtype = v[1],
                                .shape = v[2],
                                .axes = v[4],
                                .fortran_order = wfs_slice_is(wfs_py_string(pickle, v[3]), "F")};
        return true;
    }
    bool is_masked = wfs_slice_is(name, "_mareconstruct");
    if (!is_jax && !is_masked && !wfs_slice_is(name, "_reconstruct"))
        return false;
    /* After a version. */
    wfs_py_unpack(pickle, is_jax ? v[2] : wfs_py_state(pickle, value), v, WFS_COUNT(v));
    int64_t flag = 0;
    wfs_py_integer(pickle, v[3], &flag);
    *array = (wfs_pickled_array){.shape = v[1],
                                 .dtype = v[2],
                                 .data = v[4],
                                 .mask = is_masked ? v[5] : 0,
                                 .fortran_order = flag || wfs_py_is_true(pickle, v[3])};
    return true;
}

/* The unit of a time, which protocol 2 wraps as it does all bytes. */
static void add_time_unit(const wfs_pickle *pickle, wfs_value metadata, wfs_text *descr)
{
    wfs_value pair[2];
    wfs_value unit[2];
    uint64_t times = 1;
    wfs_py_unpack(pickle, metadata, pair, WFS_COUNT(pair));
    wfs_py_unpack(pickle, pair[1], unit, WFS_COUNT(unit));
    if (wfs_py_kind(pickle, unit[0]) == WFS_PY_OBJECT)
        wfs_py_arguments(pickle, unit[0], unit, 1);
    wfs_py_count(pickle, unit[1], &times);
    wfs_slice name = wfs_py_string(pickle, unit[0]);
    if (!name.length || wfs_slice_is(name, "generic"))
        return;
    wfs_text_puts(descr, "[");
    if (times != 1)
        wfs_text_number(descr, times);
    wfs_text_printf(descr, "%.*s]", WFS_SLICE_ARGS(name));
}

/* Writes the dtype as an .npy file does. False if its elements have fields. */
static bool describe_dtype(const wfs_pickle *pickle, wfs_value dtype, wfs_text *descr)
{
    enum {
        ORDER = 1,
        SUBARRAY,
        NAMES,
        METADATA = 8,
        FIELDS
    };
    wfs_value code;
    wfs_value state[FIELDS];
    wfs_py_arguments(pickle, dtype, &code, 1);
    wfs_py_unpack(pickle, wfs_py_state(pickle, dtype), state, FIELDS);
    wfs_text_printf(descr, "%.*s%.*s", WFS_SLICE_ARGS(wfs_py_string(pickle, state[ORDER])),
                    WFS_SLICE_ARGS(wfs_py_string(pickle, code)));
    if (descr->length > 1 && (descr->data[1] == 'M' || descr->data[1] == 'm'))
        add_time_unit(pickle, state[METADATA], descr);
    return !state[SUBARRAY] && !state[NAMES];
}

/* The types of ml_dtypes pickle as classes, with the names that torch has for them. */
static bool choose_dtype(const wfs_pickle *pickle, wfs_value dtype, wfs_text *descr,
                         wfs_tensor_spec *spec, wfs_decoder *decoder)
{
    wfs_value code;
    wfs_py_arguments(pickle, dtype, &code, 1);
    bool is_simple = describe_dtype(pickle, dtype, descr);
    if (wfs_py_kind(pickle, code) != WFS_PY_GLOBAL)
        return is_simple &&
               wfs_npy_choose_dtype((wfs_slice){descr->data, descr->length}, spec, decoder);
    spec->dtype = wfs_torch_dtype(wfs_py_name(pickle, code)).dtype;
    *decoder = wfs_decoder_new((wfs_extent){0}, spec->dtype);
    return spec->dtype && !wfs_slice_starts((wfs_slice){descr->data, descr->length}, ">");
}

/* Fills STRIDES, and puts SHAPE in the order of the array's own axes. */
static bool arrange(const wfs_pickle *pickle, const wfs_pickled_array *array, uint64_t *shape,
                    uint64_t *strides, size_t rank)
{
    wfs_shape_strides(shape, rank, array->fortran_order, strides);
    if (!array->axes)
        return true;
    uint64_t axes[WFS_MAX_RANK];
    uint64_t stored[2][WFS_MAX_RANK];
    uint64_t seen = 0;
    memcpy(stored[0], shape, rank * sizeof(*shape));
    memcpy(stored[1], strides, rank * sizeof(*shape));
    if (wfs_py_counts(pickle, array->axes, axes, WFS_MAX_RANK) != (int)rank)
        return false;
    for (size_t i = 0; i < rank; i++) {
        if (axes[i] >= rank || seen >> axes[i] & 1)
            return false;
        seen |= (uint64_t)1 << axes[i];
        shape[i] = stored[0][axes[i]];
        strides[i] = stored[1][axes[i]];
    }
    return true;
}

static void keep_upper_halves(wfs_tensor_spec *spec, wfs_decoder *decoder, uint64_t *strides)
{
    spec->dtype = decoder->dtype = WFS_DTYPE_BF16;
    spec->size /= 2;
    decoder->unit = 2;
    decoder->stored.start += 2;
    for (size_t i = 0; i < spec->rank; i++)
        strides[i] *= 2;
}

int wfs_pickled_array_add(const wfs_torch *torch, const wfs_pickled_array *array,
                          wfs_array_part part, wfs_tensor_spec spec, wfs_error *error)
{
    wfs_builder *builder = torch->builder;
    WFS_AUTO(wfs_text) descr = {0};
    wfs_decoder decoder;
    bool is_known = part == WFS_ARRAY_MASK
                        ? wfs_npy_choose_dtype(wfs_slice_of("b1"), &spec, &decoder)
                        : choose_dtype(torch->pickle, array->dtype, &descr, &spec, &decoder);
    if (descr.failed)
        return wfs_fail_memory(error);
    if (!is_known)
        return wfs_builder_leave_out(builder, spec.name, error, WFS_NPY_NO_SUCH_DTYPE);
    uint64_t shape[WFS_MAX_RANK];
    uint64_t strides[WFS_MAX_RANK];
    int rank = wfs_py_counts(torch->pickle, array->shape, shape, WFS_MAX_RANK);
    if (rank > WFS_MAX_RANK)
        return wfs_builder_fail_tensor(builder, spec.name, error,
                                       "more dimensions than the limit of %d", WFS_MAX_RANK);
    spec.shape = shape;
    spec.rank = rank < 0 ? 0 : (size_t)rank;
    uint64_t elements;
    wfs_region bytes = {0};
    if (rank < 0 || !wfs_shape_elements(shape, spec.rank, &elements) ||
        __builtin_mul_overflow(elements, decoder.unit, &spec.size) ||
        !arrange(torch->pickle, array, shape, strides, spec.rank) ||
        (spec.size &&
         !wfs_torch_find_bytes(torch, part == WFS_ARRAY_MASK ? array->mask : array->data, spec.size,
                               &bytes)))
        return wfs_builder_fail_tensor(builder, spec.name, error,
                                       "its shape is damaged, or does not fit its bytes");
    decoder.stored.extent = bytes.extent;
    decoder.stored.start = bytes.start;
    if (part == WFS_ARRAY_AS_BF16 && spec.dtype == WFS_DTYPE_F32 && !decoder.word)
        keep_upper_halves(&spec, &decoder, strides);
    WFS_TRY(wfs_builder_strides(builder, &spec, strides, &decoder, error));
    return wfs_builder_decoded(builder, spec, &decoder, error);
}
