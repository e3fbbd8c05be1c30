/* The ways in which torch pickles a tensor. Each is a call to one of torch._utils._rebuild_*, which
 * is read and never made. A tensor that is stored as several is served as those. */
#include <stdio.h>

#include "format/pytorch/array.h"
#include "format/pytorch/walk.h"

/* A parameter of a subclass is three calls deep; a pickle may make the chain a cycle. */
#define MAX_WRAPPERS 8

/* The call that makes a tensor, without those that only wrap it. */
typedef struct call {
    wfs_value value; /* None where a wrapper names the function and its arguments apart */
    wfs_slice name;
    wfs_value arguments;
    wfs_slice subclass;
    wfs_slice dtype;                    /* that an array is cast to */
    wfs_value states[MAX_WRAPPERS + 1]; /* each holds attributes */
    size_t state_count;
} call;

static wfs_value first_of(const wfs_pickle *pickle, wfs_value sequence)
{
    wfs_value first;
    wfs_py_unpack(pickle, sequence, &first, 1);
    return first;
}

/* Before 0.4, torch pickled these as it does any class. */
static bool is_old_variable(wfs_slice name)
{
    return wfs_slice_is(name, "Parameter") || wfs_slice_is(name, "Variable");
}

static bool is_old_tensor(const wfs_pickle *pickle, wfs_value value)
{
    return wfs_slice_ends(wfs_torch_name(pickle, value), "Tensor") &&
           wfs_torch_is_storage(pickle, first_of(pickle, wfs_py_state(pickle, value)));
}

static bool is_in_tar(const wfs_torch *torch, wfs_value value)
{
    wfs_value key = wfs_py_part(torch->pickle, value, WFS_PY_PERSISTENT, 0);
    return torch->find_view && wfs_py_kind(torch->pickle, key) == WFS_PY_STRING;
}

bool wfs_torch_is_tensor(const wfs_torch *torch, wfs_value value)
{
    const wfs_pickle *pickle = torch->pickle;
    if (wfs_py_kind(pickle, value) != WFS_PY_OBJECT)
        return is_in_tar(torch, value) || wfs_torch_is_storage(pickle, value);
    wfs_slice name = wfs_torch_name(pickle, value);
    wfs_pickled_array array;
    if (!name.length)
        return wfs_pickled_array_of(pickle, value, &array) &&
               wfs_py_kind(pickle, array.data) != WFS_PY_SEQUENCE;
    return wfs_slice_starts(name, "_rebuild_") || wfs_torch_is_storage(pickle, value) ||
           is_old_variable(name) || is_old_tensor(pickle, value) ||
           wfs_slice_is(name, "ShardedTensor");
}

static void enter(const wfs_pickle *pickle, wfs_value value, call *c)
{
    c->value = value;
    c->name = wfs_torch_name(pickle, value);
    c->arguments = wfs_py_part(pickle, value, WFS_PY_OBJECT, WFS_PY_ARGUMENTS);
}

static call unwrap(const wfs_pickle *pickle, wfs_value value)
{
    call c = {.subclass = wfs_torch_name(pickle, value), .dtype = {"", 0}};
    enter(pickle, value, &c);
    if (wfs_slice_starts(c.name, "_rebuild_") || wfs_slice_is(c.name, "ShardedTensor"))
        c.states[c.state_count++] = wfs_py_state(pickle, value);
    for (int depth = 0; depth < MAX_WRAPPERS; depth++) {
        wfs_value given[4];
        wfs_py_unpack(pickle, c.arguments, given, WFS_COUNT(given));
        if (wfs_slice_starts(c.name, "_rebuild_from_type")) {
            c.value = 0;
            c.name = wfs_torch_name(pickle, given[0]);
            c.subclass = wfs_torch_name(pickle, given[1]);
            c.arguments = given[2];
            c.states[c.state_count++] = given[3];
        } else if (wfs_slice_starts(c.name, "_rebuild_parameter")) {
            c.states[c.state_count++] = given[3];
            enter(pickle, given[0], &c);
        } else if (wfs_slice_starts(c.name, "_rebuild_device_tensor_from") ||
                   wfs_slice_is(c.name, "_rebuild_xla_tensor")) {
            c.dtype = wfs_torch_name(pickle, given[1]);
            enter(pickle, given[0], &c);
        } else if (is_old_variable(c.name)) {
            wfs_value data = first_of(pickle, wfs_py_state(pickle, c.value));
            enter(pickle, data ? data : given[0], &c);
        } else {
            break;
        }
    }
    return c;
}

/* Sets VIEW to what a storage or a key in a tar stands for. */
static int view_whole(const wfs_walk *w, wfs_value value, wfs_slice name, wfs_torch_view *view)
{
    const wfs_torch *torch = w->torch;
    if (wfs_torch_is_storage(w->pickle, value))
        return wfs_torch_view_storage(torch, value, name, view, w->error);
    if (!is_in_tar(torch, value))
        return wfs_builder_fail_tensor(torch->builder, name, w->error,
                                       "its storage, offset, shape or strides are damaged");
    wfs_value key = wfs_py_part(w->pickle, value, WFS_PY_PERSISTENT, 0);
    return torch->find_view(torch->container, wfs_py_string(w->pickle, key), view, w->error);
}

enum {
    STORAGE,
    OFFSET,
    SHAPE,
    STRIDES,
    FIFTH,
    HOOKS,
    SEVENTH,
    EIGHTH,
    ARGUMENTS
};

static int read_view(wfs_walk *w, const call *c, wfs_slice name, wfs_torch_view *view)
{
    const wfs_pickle *pickle = w->pickle;
    wfs_value given[ARGUMENTS];
    wfs_py_unpack(pickle, c->arguments, given, ARGUMENTS);
    WFS_TRY(view_whole(w, given[STORAGE], name, view));
    /* Several elements share a byte, and torch does not say how its rows are padded. */
    if (wfs_slice_is(view->type.name, "QUInt4x2Storage") ||
        wfs_slice_is(view->type.name, "QUInt2x4Storage"))
        return 0;
    int rank = wfs_py_counts(pickle, given[SHAPE], view->shape, WFS_MAX_RANK);
    if (rank > WFS_MAX_RANK)
        return wfs_builder_fail_tensor(w->torch->builder, name, w->error,
                                       "more dimensions than the limit of %d", WFS_MAX_RANK);
    uint64_t offset;
    if (rank < 0 || !wfs_py_count(pickle, given[OFFSET], &offset) ||
        wfs_py_counts(pickle, given[STRIDES], view->strides, WFS_MAX_RANK) != rank)
        return wfs_builder_fail_tensor(w->torch->builder, name, w->error,
                                       "its storage, offset, shape or strides are damaged");
    view->offset += offset;
    view->rank = (size_t)rank;
    bool has_dtype = wfs_slice_is(c->name, "_rebuild_tensor_v3");
    if (has_dtype)
        view->type = wfs_torch_dtype(wfs_torch_name(pickle, given[SEVENTH]));
    wfs_value flags = given[has_dtype ? EIGHTH : SEVENTH];
    view->conjugate = wfs_py_is_true(pickle, wfs_py_member(pickle, flags, "conj"));
    view->negate = wfs_py_is_true(pickle, wfs_py_member(pickle, flags, "neg"));
    return wfs_walk_take_steps(w, 2 * view->rank);
}

static int add_dense(wfs_walk *w, const call *c, bool is_view)
{
    wfs_tensor_spec spec;
    wfs_torch_view view;
    WFS_TRY(wfs_walk_count(w, &spec));
    if (w->counting)
        return 0;
    WFS_TRY(is_view ? read_view(w, c, spec.name, &view)
                    : view_whole(w, c->value, spec.name, &view));
    return wfs_torch_add_view(w->torch->builder, &view, spec, w->error);
}

static int add_array_part(wfs_walk *w, const wfs_pickled_array *array, wfs_array_part part)
{
    wfs_tensor_spec spec;
    WFS_TRY(wfs_walk_count(w, &spec));
    spec.naming = WFS_NAME_INNER;
    WFS_TRY(wfs_walk_take_steps(w, 8));
    if (w->counting)
        return 0;
    return wfs_pickled_array_add(w->torch, array, part, spec, w->error);
}

static int add_array(wfs_walk *w, const call *c, const wfs_pickled_array *array)
{
    wfs_py_node(w->pickle, c->value)->is_served = true;
    if (array->mask)
        w->part_of = WFS_WHOLE_MASKED;
    bool is_bf16 = wfs_slice_is(c->dtype, "bfloat16");
    WFS_TRY(add_array_part(w, array, is_bf16 ? WFS_ARRAY_AS_BF16 : WFS_ARRAY_VALUES));
    wfs_walk_mark mark = wfs_walk_push(w, "mask");
    WFS_TRY(array->mask ? add_array_part(w, array, WFS_ARRAY_MASK) : 0);
    wfs_walk_pop(w, mark);
    return 0;
}

static int leave_out(wfs_walk *w, const call *c, const char *reason, wfs_slice more)
{
    wfs_tensor_spec spec;
    WFS_TRY(wfs_walk_count(w, &spec));
    if (w->counting)
        return 0;
    wfs_torch_dismiss(w->pickle, c->arguments);
    w->torch->builder->manifest->has_lost_tensors = true;
    return wfs_builder_leave_out(w->torch->builder, spec.name, w->error, "%s%.*s", reason,
                                 WFS_SLICE_ARGS(more));
}

/* What it takes to put the parts together again, as metadata under the tensor's name. */
static int add_fact(wfs_walk *w, const char *segment, wfs_value value)
{
    uint64_t counts[WFS_MAX_RANK];
    WFS_AUTO(wfs_text) json = {0};
    int rank = wfs_py_counts(w->pickle, value, counts, WFS_MAX_RANK);
    if (wfs_py_count(w->pickle, value, counts))
        wfs_text_number(&json, counts[0]);
    else if (rank >= 0 && rank <= WFS_MAX_RANK)
        wfs_text_shape(&json, counts, (size_t)rank);
    if (json.failed)
        return wfs_fail_memory(w->error);
    if (w->counting || !json.length)
        return 0;
    wfs_walk_mark mark = wfs_walk_push(w, segment);
    if (w->name.failed)
        return wfs_fail_memory(w->error);
    wfs_slice key = {w->name.data, w->name.length};
    WFS_TRY(wfs_builder_metadata(w->torch->builder, key, json.data, w->error));
    wfs_walk_pop(w, mark);
    return 0;
}

/* A scale or a zero point: a tensor with one for each channel, or a number for them all. */
static int add_parameter(wfs_walk *w, const call *c, const char *segment, wfs_value value)
{
    if (wfs_torch_is_tensor(w->torch, value))
        return wfs_walk_below(w, segment, value);
    wfs_walk_mark mark = wfs_walk_push(w, segment);
    int64_t bits = 0;
    bool is_float = wfs_py_kind(w->pickle, value) == WFS_PY_FLOAT;
    if (is_float || wfs_py_integer(w->pickle, value, &bits)) {
        wfs_tensor_spec spec;
        WFS_TRY(wfs_walk_count(w, &spec));
        spec.dtype = is_float ? WFS_DTYPE_F64 : WFS_DTYPE_I64;
        spec.size = sizeof(bits);
        const wfs_manifest *manifest = w->torch->builder->manifest;
        if (manifest->tensor_count)
            spec.source_offset = manifest->tensors[manifest->tensor_count - 1].source_offset;
        bits = is_float ? wfs_py_node(w->pickle, value)->integer : bits;
        wfs_decoder decoder =
            wfs_decoder_new(wfs_extent_constant((uint64_t)bits, sizeof(bits)), spec.dtype);
        if (!w->counting)
            WFS_TRY(wfs_builder_decoded(w->torch->builder, spec, &decoder, w->error));
    } else {
        WFS_TRY(leave_out(w, c, "it is stored as a list of numbers", (wfs_slice){"", 0}));
    }
    wfs_walk_pop(w, mark);
    return 0;
}

static int add_quantised(wfs_walk *w, const call *c, const wfs_value *given)
{
    wfs_value scheme[4]; /* its name, the scale, the zero point, the axis */
    wfs_py_unpack(w->pickle, given[FIFTH], scheme, WFS_COUNT(scheme));
    w->part_of = WFS_WHOLE_QUANTISED;
    WFS_TRY(add_dense(w, c, true));
    WFS_TRY(add_parameter(w, c, "scale", scheme[1]));
    WFS_TRY(add_parameter(w, c, "zero_point", scheme[2]));
    return add_fact(w, "axis", scheme[3]);
}

/* SEGMENTS ends with NULL. */
static int add_parts(wfs_walk *w, wfs_whole whole, const char *const *segments,
                     const wfs_value *parts)
{
    w->part_of = whole;
    for (size_t i = 0; segments[i]; i++) {
        if (!wfs_torch_is_tensor(w->torch, parts[i]))
            return wfs_builder_fail(w->torch->builder, w->error, "tensor %s: its %s are damaged",
                                    w->name.failed ? "" : w->name.data, segments[i]);
        WFS_TRY(wfs_walk_below(w, segments[i], parts[i]));
    }
    return 0;
}

static int add_sparse(wfs_walk *w, const wfs_value *given)
{
    static const char *const listed[] = {"indices", "values", NULL};
    static const char *const by_rows[] = {"crow_indices", "col_indices", "values", NULL};
    static const char *const by_columns[] = {"ccol_indices", "row_indices", "values", NULL};
    wfs_value parts[4];
    wfs_value name;
    wfs_py_unpack(w->pickle, given[1], parts, WFS_COUNT(parts));
    wfs_py_arguments(w->pickle, given[0], &name, 1);
    wfs_slice layout = name ? wfs_py_string(w->pickle, name) : wfs_py_name(w->pickle, given[0]);
    bool is_listed = wfs_slice_ends(layout, "coo");
    const char *const *names = by_rows;
    if (is_listed)
        names = listed;
    else if (wfs_slice_ends(layout, "c"))
        names = by_columns;
    WFS_TRY(add_parts(w, WFS_WHOLE_SPARSE, names, parts));
    return add_fact(w, "shape", parts[is_listed ? 2 : 3]);
}

/* PIECES is a DTensor's one local tensor, or the list of a ShardedTensor's local shards. */
static int add_pieces(wfs_walk *w, const call *c, wfs_value pieces)
{
    wfs_value two[2];
    size_t count = wfs_py_unpack(w->pickle, pieces, two, WFS_COUNT(two));
    size_t found = w->found;
    size_t position = 0;
    w->part_of = WFS_WHOLE_SHARDED;
    if (wfs_torch_is_tensor(w->torch, pieces))
        WFS_TRY(wfs_walk_below(w, NULL, pieces));
    for (wfs_py_items i = wfs_py_iterate(w->pickle, count ? pieces : 0); wfs_py_next(&i);) {
        char number[24];
        snprintf(number, sizeof(number), "%zu", position++);
        WFS_TRY(wfs_walk_take_steps(w, 8));
        WFS_TRY(wfs_walk_below(w, count > 1 ? number : NULL,
                               wfs_py_member(w->pickle, i.value, "tensor")));
    }
    if (w->found == found)
        return leave_out(w, c, "this rank has no piece of it", (wfs_slice){"", 0});
    if (w->counting)
        return 0;
    return wfs_builder_fall_short(w->torch->builder, (wfs_slice){w->name.data, w->name.length},
                                  "only this rank's piece is in the file, and is served, of",
                                  w->error);
}

/* A subclass without a storage of its own: its attributes are its data. */
static int add_wrapper(wfs_walk *w, call *c)
{
    wfs_value state = c->state_count ? c->states[--c->state_count] : 0;
    if (wfs_slice_is(c->subclass, "ShardedTensor"))
        return add_pieces(w, c, first_of(w->pickle, state));
    if (wfs_slice_is(c->subclass, "DTensor")) {
        /* Its mesh holds a tensor of ranks. */
        wfs_torch_dismiss(w->pickle, wfs_py_member(w->pickle, state, "_spec"));
        return add_pieces(w, c, wfs_py_member(w->pickle, state, "_local_tensor"));
    }
    size_t found = w->found;
    w->part_of = WFS_WHOLE_SUBCLASS;
    WFS_TRY(wfs_walk_state(w, state));
    if (w->found > found)
        return 0;
    if (wfs_slice_is(c->name, "_rebuild_wrapper_subclass"))
        return leave_out(w, c, "it holds no data", (wfs_slice){"", 0});
    return leave_out(w, c, "it is made by ",
                     c->name.length ? c->name : wfs_slice_of("foreign code"));
}

static int add_tensor(wfs_walk *w, call *c)
{
    static const char *const nested[] = {"buffer", "sizes", "strides", "storage_offsets", NULL};
    wfs_pickled_array array;
    if (wfs_slice_is(c->name, "_rebuild_tensor_v2") ||
        wfs_slice_is(c->name, "_rebuild_tensor_v3") || wfs_slice_is(c->name, "_rebuild_tensor"))
        return add_dense(w, c, true);
    if (is_old_tensor(w->pickle, c->value)) {
        c->arguments = wfs_py_state(w->pickle, c->value);
        return add_dense(w, c, true);
    }
    if (is_in_tar(w->torch, c->value) || wfs_torch_is_storage(w->pickle, c->value))
        return add_dense(w, c, false);
    if (wfs_pickled_array_of(w->pickle, c->value, &array))
        return add_array(w, c, &array);
    wfs_value given[ARGUMENTS];
    wfs_py_unpack(w->pickle, c->arguments, given, ARGUMENTS);
    if (wfs_slice_is(c->name, "_rebuild_qtensor"))
        return add_quantised(w, c, given);
    if (wfs_slice_starts(c->name, "_rebuild_sparse"))
        return add_sparse(w, given);
    if (wfs_slice_is(c->name, "_rebuild_nested_tensor"))
        return add_parts(w, WFS_WHOLE_NESTED, nested, given);
    if (wfs_slice_starts(c->name, "_rebuild_meta"))
        return leave_out(w, c, "a meta tensor has no data", (wfs_slice){"", 0});
    return add_wrapper(w, c);
}

int wfs_walk_tensor(wfs_walk *w, wfs_value value, bool with_attributes)
{
    call c = unwrap(w->pickle, value);
    wfs_whole part_of = w->part_of;
    bool in_attribute = w->in_attribute;
    wfs_walk_mark mark = wfs_walk_push(w, w->segments ? NULL : "tensor");
    WFS_TRY(add_tensor(w, &c));
    w->part_of = part_of;
    w->in_attribute = true;
    for (size_t i = 0; with_attributes && i < c.state_count; i++)
        WFS_TRY(wfs_walk_state(w, c.states[i]));
    w->in_attribute = in_attribute;
    wfs_walk_pop(w, mark);
    return 0;
}
