#include "format/derived/average.h"

#include "format/derived/effort.h"
#include "format/derived/schemes/signs.h"

/* Bytes of two tensors that are compared at a time. */
#define WINDOW (256 * WFS_KIB)
/* Comparing these costs about as much as matching a name. */
#define BYTES_IN_A_VISIT 16

typedef struct averaging {
    wfs_plan *plan;
    const wfs_term *terms;
    size_t count;
    wfs_edit_state *inputs; /* the tensors of each term */
    uint64_t *visits;
} averaging;

static void averaging_clear(averaging *a)
{
    for (size_t i = 0; a->inputs && i < a->count; i++)
        wfs_edit_state_clear(&a->inputs[i]);
    free(a->inputs);
}

int wfs_edit_sum(wfs_edit_state *edit, wfs_manifest_tensor *stored,
                 const wfs_manifest_tensor *const *tensors, const double *weights, size_t count,
                 wfs_error *error)
{
    wfs_dtype exact = stored->dtype == WFS_DTYPE_F64 ? WFS_DTYPE_F64 : WFS_DTYPE_F32;
    wfs_data operands[WFS_MAX_AVERAGED];
    if (!stored->info.size)
        return 0;
    for (size_t i = 0; i < count; i++) {
        WFS_TRY(wfs_edit_operand(edit, tensors[i], exact, &operands[i], error));
        operands[i].weight = weights[i];
    }
    wfs_decoder decoder =
        wfs_decoder_of_operation(WFS_OP_AVERAGE, stored->dtype, stored->info.size);
    return wfs_edit_operate(edit, stored, &decoder, operands, count, error);
}

static int take_term(averaging *a, size_t which)
{
    const wfs_term *term = &a->terms[which];
    wfs_edit_state *input = &a->inputs[which];
    wfs_error *error = a->plan->error;
    input->manifest = a->plan->edit->manifest;
    *a->visits += WFS_VISITS_TO_JUDGE * term->manifest->tensor_count;
    WFS_TRY(wfs_effort_check(&(wfs_effort){*a->visits}, 0, input->manifest->pool.size, error));
    for (size_t i = 0; i < term->manifest->tensor_count; i++)
        WFS_TRY(wfs_edit_put(input, term->manifest, i, term->first, error));
    WFS_AUTO(wfs_plan) plan = {input, a->plan->fileset, error};
    for (size_t i = 0; i < input->count; i++)
        if (wfs_plan_refuse_quantised(&plan, &input->items[i]) < 0)
            return wfs_fail(error, error->code, "%s: %s", term->path, error->message);
    return 0;
}

/* Whether term number OTHER has each name that number WHICH has. */
static int check_names(const averaging *a, size_t which, size_t other)
{
    const wfs_edit_state *input = &a->inputs[which];
    for (size_t i = 0; i < input->count; i++)
        if (!wfs_edit_find(&a->inputs[other], wfs_item_name(&input->items[i])))
            return wfs_plan_doubt(a->plan, "tensor %s is in %s, but not in %s",
                                  input->items[i].stored.info.name, a->terms[which].path,
                                  a->terms[other].path);
    return 0;
}

/* ONE and OTHER have the same size. */
static int compare(const averaging *a, const wfs_manifest_tensor *one,
                   const wfs_manifest_tensor *other, bool *are_equal)
{
    wfs_error *error = a->plan->error;
    uint64_t size = one->info.size;
    *a->visits += size / BYTES_IN_A_VISIT;
    WFS_TRY(wfs_effort_check(&(wfs_effort){*a->visits}, 0, 0, error));
    WFS_AUTO(wfs_layout) both = {0};
    WFS_TRY(wfs_manifest_place(a->plan->edit->manifest, one, 0, size, &both, 0, error));
    WFS_TRY(wfs_manifest_place(a->plan->edit->manifest, other, 0, size, &both, size, error));
    WFS_AUTOFREE char *bytes = malloc(2 * wfs_min(size, WINDOW) + 1);
    if (!bytes)
        return wfs_fail_memory(error);
    *are_equal = true;
    for (uint64_t at = 0; *are_equal && at < size; at += WINDOW) {
        size_t n = wfs_min(size - at, WINDOW);
        WFS_TRY(wfs_read_ranges(&both, at, bytes, n, NULL, error));
        WFS_TRY(wfs_read_ranges(&both, size + at, bytes + n, n, NULL, error));
        *are_equal = memcmp(bytes, bytes + n, n) == 0;
    }
    return 0;
}

/* ONE is the first term's tensor, and OTHER that of term number WHICH. */
static int check_agreement(const averaging *a, const wfs_manifest_tensor *one,
                           const wfs_manifest_tensor *other, size_t which)
{
    const char *first = a->terms->path;
    const char *second = a->terms[which].path;
    if (!wfs_have_one_shape(&one->info, &other->info, 0))
        return wfs_plan_doubt(a->plan, "its shape in %s is not its shape in %s", second, first);
    if (wfs_holds_floats(one) && wfs_holds_floats(other))
        return 0;
    if (strcmp(one->info.dtype, other->info.dtype) != 0 || one->info.size != other->info.size)
        return wfs_plan_doubt(a->plan, "it is %s in %s, but %s in %s", one->info.dtype, first,
                              other->info.dtype, second);
    bool are_equal;
    WFS_TRY(compare(a, one, other, &are_equal));
    if (!are_equal)
        return wfs_plan_doubt(a->plan, "it is %s, which is not averaged, and differs in %s and %s",
                              one->info.dtype, first, second);
    return 0;
}

static int add_sum(const averaging *a, wfs_item item)
{
    const wfs_manifest_tensor *tensors[WFS_MAX_AVERAGED];
    double weights[WFS_MAX_AVERAGED];
    wfs_edit_state *edit = a->plan->edit;
    for (size_t i = 0; i < a->count; i++) {
        tensors[i] = &wfs_edit_find(&a->inputs[i], wfs_item_name(&item))->stored;
        weights[i] = a->terms[i].weight;
        if (i)
            WFS_TRY(check_agreement(a, tensors[0], tensors[i], i));
    }
    if (wfs_holds_floats(&item.stored))
        WFS_TRY(wfs_edit_sum(edit, &item.stored, tensors, weights, a->count, a->plan->error));
    WFS_TRY(wfs_effort_check(&(wfs_effort){0}, 0, edit->manifest->pool.size, a->plan->error));
    return wfs_edit_put_item(edit, item, a->plan->error);
}

int wfs_edit_average(wfs_plan *plan, const wfs_term *terms, size_t count, uint64_t *visits)
{
    WFS_AUTO(averaging) a = {plan, terms, count, calloc(count, sizeof(wfs_edit_state)), visits};
    if (!a.inputs)
        return wfs_fail_memory(plan->error);
    for (size_t i = 0; i < count; i++) {
        WFS_TRY(take_term(&a, i));
        WFS_TRY(check_names(&a, 0, i));
        WFS_TRY(check_names(&a, i, 0));
    }
    for (size_t i = 0; i < a.inputs->count; i++)
        if (add_sum(&a, a.inputs->items[i]) < 0)
            return wfs_fail_at_tensor(wfs_item_name(&a.inputs->items[i]), plan->error);
    return 0;
}
