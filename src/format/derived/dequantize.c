#include "format/derived/dequantize.h"

#include "format/derived/effort.h"
#include "format/derived/schemes/signs.h"
#include "format/derived/schemes/table.h"

/* Changes nothing unless it succeeds, memory aside. */
static int apply_scales(wfs_plan *plan)
{
    wfs_edit_state *edit = plan->edit;
    wfs_item *item = plan->values;
    wfs_decoder decoder = wfs_decoder_of_operation(WFS_OP_SCALE, WFS_DTYPE_F32, 0);
    decoder.operation.scale = plan->scaling;
    const uint64_t *shape =
        wfs_pool_copy(&edit->manifest->pool, plan->shape, plan->rank * sizeof(uint64_t));
    if (!shape)
        return wfs_fail_memory(plan->error);
    wfs_slice name = {plan->name.data, plan->name.length};
    if (wfs_dtype_size(WFS_DTYPE_F32, shape, plan->rank, &decoder.operation.size) < 0 ||
        wfs_divide_up(plan->scaling.columns, plan->scaling.block_columns) > WFS_MAX_GROUPS)
        return wfs_plan_doubt(plan, "it has more scales in a row than the limit of %d",
                              WFS_MAX_GROUPS);
    if (wfs_edit_find(edit, name) && wfs_edit_find(edit, name) != item)
        return wfs_plan_doubt(plan, "there is a tensor %s already", name.bytes);
    WFS_TRY(
        wfs_edit_operate(edit, &item->stored, &decoder, plan->operands, plan->count, plan->error));
    item->stored.info.shape = shape;
    item->stored.info.rank = plan->rank;
    item->stored.part_of = WFS_WHOLE_ITSELF;
    for (size_t i = 0; i < plan->part_count; i++) {
        wfs_edit_drop(edit, plan->parts[i]);
        plan->parts[i]->is_absorbed = plan->parts[i] != item;
    }
    WFS_TRY(wfs_edit_restore(edit, item, name, plan->error));
    /* The layer has kept its stem, so the sorted names serve as they are. */
    plan->named_at = edit->namings;
    return 0;
}

static int dequantize(wfs_plan *plan, wfs_dtype dtype)
{
    wfs_item *item = plan->values;
    WFS_TRY(wfs_plan_make(plan));
    if (plan->count)
        WFS_TRY(apply_scales(plan));
    item->origin.is_dequantised = true;
    item->step = plan->edit->step;
    return wfs_edit_cast(plan->edit, &item->stored, dtype, plan->error);
}

int wfs_edit_dequantize(wfs_plan *plan, const wfs_glob *glob, wfs_dtype dtype, size_t *matched,
                        uint64_t *visits)
{
    wfs_edit_state *edit = plan->edit;
    if (plan->named_at != edit->namings)
        *visits += WFS_VISITS_TO_JUDGE * edit->count;
    wfs_plan_refresh(plan);
    for (wfs_item *item = edit->items; item && item < edit->items + edit->count; item++) {
        if (item->is_gone)
            continue;
        WFS_TRY(wfs_plan_start(plan, item));
        wfs_slice result = {plan->name.data, plan->name.length};
        bool is_named = wfs_glob_match(glob, wfs_item_name(item), NULL);
        if (!is_named &&
            (result.length == item->stored.info.name_length || !wfs_glob_match(glob, result, NULL)))
            continue;
        bool is_quantised = false;
        *visits += WFS_VISITS_TO_JUDGE;
        if (wfs_plan_is_quantised(plan, &is_quantised) < 0 ||
            (is_quantised && dequantize(plan, dtype) < 0))
            return wfs_fail_at_tensor(wfs_item_name(item), plan->error);
        *matched += is_named || is_quantised;
    }
    return 0;
}

/* Sets IS_SCALED if there were separate scales, and they have been applied. */
static int scale(wfs_plan *plan, bool *is_scaled)
{
    wfs_manifest_tensor *stored = &plan->values->stored;
    const char *dtype = stored->info.dtype;
    bool is_quantised = false;
    /* It is known by its bytes anyway. */
    if (!stored->dtype ||
        (wfs_dtype_describe(stored->dtype)->block_elements > 1 && !wfs_dtype_widens(stored->dtype)))
        return 0;
    WFS_TRY(wfs_plan_is_quantised(plan, &is_quantised));
    if (is_quantised)
        WFS_TRY(wfs_plan_make(plan));
    if (!is_quantised || !plan->count)
        return 0;
    WFS_TRY(apply_scales(plan));
    stored->info.dtype = dtype;
    *is_scaled = true;
    return 0;
}

static int scale_all(wfs_edit_state *edit, const char *label, wfs_error *error)
{
    WFS_AUTO(wfs_plan) plan = {edit, NULL, error};
    size_t applied = 0;
    size_t refused = 0;
    wfs_error first_refusal;
    wfs_plan_refresh(&plan);
    for (wfs_item *item = edit->items; item && item < edit->items + edit->count; item++) {
        bool is_scaled = false;
        if (item->is_gone)
            continue;
        WFS_TRY(wfs_plan_start(&plan, item));
        if (scale(&plan, &is_scaled) == 0) {
            applied += is_scaled;
            continue;
        }
        if (wfs_fail_at_tensor(wfs_item_name(item), error) != -EIO)
            return -error->code;
        if (!refused++)
            first_refusal = *error;
        bool is_plain;
        WFS_TRY(wfs_plan_is_plain_fp8(&plan, &is_plain));
        item->stored.is_undecoded = !is_plain;
    }
    if (applied)
        wfs_manifest_warn(edit->manifest, "%s: separate scales are applied to %zu tensor%s", label,
                          applied, applied == 1 ? "" : "s");
    if (refused)
        wfs_manifest_warn(edit->manifest,
                          "%s: scales are not applied to %zu tensor%s, whose stored bytes are "
                          "taken as they are: %s",
                          label, refused, refused == 1 ? "" : "s", first_refusal.message);
    return 0;
}

wfs_manifest *wfs_manifest_scaled(const wfs_manifest *manifest, const char *label, bool is_raw,
                                  wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) scaled = wfs_manifest_new(manifest->version);
    WFS_AUTO(wfs_edit_state) edit = {scaled};
    uint32_t first;
    if (!scaled)
        return wfs_fail_memory_null(error);
    scaled->widens_alone = true;
    int result = wfs_edit_take_sources(&edit, manifest, &first, error);
    for (size_t i = 0; result == 0 && i < manifest->tensor_count; i++)
        result = wfs_edit_put(&edit, manifest, i, first, error);
    if (result < 0 || (!is_raw && scale_all(&edit, label, error) < 0) ||
        wfs_edit_finish(&edit, error) < 0)
        return NULL;
    for (uint32_t i = 0; i < scaled->tensor_count; i++)
        if (!wfs_table_set(&scaled->by_name, scaled->tensors[i].info.name,
                           scaled->tensors[i].info.name_length, i))
            return wfs_fail_memory_null(error);
    return wfs_manifest_finish(scaled, label, error) < 0 ? NULL : WFS_STEAL(scaled);
}
