#include "format/derived/dequantize.h"

#include "format/derived/schemes.h"

static int fail_tensor(const wfs_item *item, wfs_error *error)
{
    if (error->code != EIO)
        return -error->code;
    return wfs_fail(error, EIO, "tensor %.*s: %s", WFS_SLICE_ARGS(wfs_item_name(item)),
                    error->message);
}

/* Changes nothing unless it succeeds, memory aside. */
static int apply(wfs_plan *plan, const wfs_scheme *scheme)
{
    wfs_draft *draft = plan->draft;
    wfs_item *item = plan->values;
    if (!item->stored.info.size)
        return wfs_plan_doubt(plan, "it is quantised, but empty");
    WFS_TRY(scheme->make_plan(plan));
    wfs_decoder decoder = wfs_decoder_new((wfs_extent){0}, WFS_DTYPE_F32);
    decoder.operation = WFS_OP_SCALE;
    decoder.scaling = plan->scaling;
    const uint64_t *shape =
        wfs_pool_copy(&draft->manifest->pool, plan->shape, plan->rank * sizeof(uint64_t));
    if (plan->name.failed || !shape)
        return wfs_fail_memory(plan->error);
    wfs_slice name = {plan->name.data, plan->name.length};
    if (wfs_dtype_size(WFS_DTYPE_F32, shape, plan->rank, &decoder.extent.size) < 0 ||
        wfs_divide_up(plan->scaling.columns, plan->scaling.block_columns) > WFS_MAX_GROUPS)
        return wfs_plan_doubt(plan, "it has more scales in a row than the limit of %d",
                              WFS_MAX_GROUPS);
    if (wfs_draft_find(draft, name) && wfs_draft_find(draft, name) != item)
        return wfs_plan_doubt(plan, "there is a tensor %s already", name.bytes);
    WFS_TRY(wfs_draft_operate(draft, &item->stored, &decoder, plan->operands, plan->count,
                              plan->error));
    item->stored.info.shape = shape;
    item->stored.info.rank = plan->rank;
    item->stored.part_of = WFS_WHOLE_ITSELF;
    for (size_t i = 0; i < plan->count; i++)
        wfs_draft_drop(draft, plan->parts[i]);
    return wfs_draft_restore(draft, item, name, plan->error);
}

static int dequantize(wfs_plan *plan, const wfs_scheme *scheme, wfs_item *item, wfs_dtype dtype)
{
    wfs_dtype stored = item->stored.dtype;
    if (scheme)
        WFS_TRY(apply(plan, scheme));
    else if (!wfs_dtype_widens(stored))
        return wfs_plan_doubt(plan, "%s has no decoder", item->stored.info.dtype);
    item->step = plan->draft->step;
    return wfs_draft_cast(plan->draft, &item->stored, dtype, plan->error);
}

static bool is_blocks(const wfs_item *item)
{
    return wfs_dtype_describe(item->stored.dtype)->block_elements > 1 ||
           (!item->stored.dtype && !item->stored.numpy_dtype);
}

int wfs_draft_dequantize(wfs_draft *draft, wfs_configs *configs, const wfs_glob *glob,
                         wfs_dtype dtype, size_t *matched, wfs_error *error)
{
    WFS_AUTO(wfs_plan) plan = {draft, configs, error};
    for (size_t i = 0; i < draft->count; i++) {
        wfs_item *item = &draft->items[i];
        const wfs_scheme *scheme = item->is_gone ? NULL : wfs_scheme_of(&plan, item);
        if (plan.name.failed)
            return wfs_fail_memory(error);
        if (item->is_gone ||
            !(wfs_glob_match(glob, wfs_item_name(item), NULL) ||
              (scheme &&
               wfs_glob_match(glob, (wfs_slice){plan.name.data, plan.name.length}, NULL))))
            continue;
        ++*matched;
        if ((scheme || is_blocks(item)) && dequantize(&plan, scheme, item, dtype) < 0)
            return fail_tensor(item, error);
    }
    return 0;
}

static int scale_all(wfs_draft *draft, const char *label, wfs_error *error)
{
    WFS_AUTO(wfs_configs) configs = {0};
    WFS_AUTO(wfs_plan) plan = {draft, &configs, error};
    size_t counts[2] = {0}; /* not applied, and applied */
    wfs_error first_doubt;
    for (size_t i = 0; i < draft->count; i++) {
        wfs_item *item = &draft->items[i];
        const char *stored = item->stored.info.dtype;
        const wfs_scheme *scheme = item->is_gone ? NULL : wfs_scheme_of(&plan, item);
        int result = scheme ? apply(&plan, scheme) : 0;
        if (result < 0 && fail_tensor(item, error) != -EIO)
            return result;
        if (result < 0 && !counts[0])
            first_doubt = *error;
        counts[result == 0] += scheme != NULL;
        item->stored.info.dtype = stored;
    }
    if (counts[1])
        wfs_manifest_warn(draft->manifest, "%s: separate scales are applied to %zu tensor%s", label,
                          counts[1], counts[1] == 1 ? "" : "s");
    if (counts[0])
        wfs_manifest_warn(draft->manifest, "%s: scales are not applied to %zu tensor%s: %s", label,
                          counts[0], counts[0] == 1 ? "" : "s", first_doubt.message);
    return 0;
}

wfs_manifest *wfs_manifest_scaled(const wfs_manifest *manifest, const char *label, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) scaled = wfs_manifest_new(manifest->version);
    WFS_AUTO(wfs_draft) draft = {scaled};
    uint32_t first;
    if (!scaled)
        return wfs_fail_memory_null(error);
    int result = wfs_draft_take_sources(&draft, manifest, &first, error);
    for (size_t i = 0; result == 0 && i < manifest->tensor_count; i++)
        result = wfs_draft_put(&draft, &manifest->tensors[i], first, !manifest->is_derived, error);
    if (result < 0 || scale_all(&draft, label, error) < 0 || wfs_draft_finish(&draft, error) < 0)
        return NULL;
    for (uint32_t i = 0; i < scaled->tensor_count; i++)
        if (!wfs_table_set(&scaled->by_name, scaled->tensors[i].info.name,
                           scaled->tensors[i].info.name_length, i))
            return wfs_fail_memory_null(error);
    return wfs_manifest_finish(scaled, label, error) < 0 ? NULL : WFS_STEAL(scaled);
}
