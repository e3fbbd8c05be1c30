#include "format/derived/schemes.h"

static const wfs_scheme *const schemes[] = {
    &wfs_scheme_qweight, &wfs_scheme_packed, &wfs_scheme_blocks, &wfs_scheme_dotted_blocks,
    &wfs_scheme_mlx,     &wfs_scheme_fp8,    &wfs_scheme_fp4,    &wfs_scheme_other,
};

void wfs_plan_clear(wfs_plan *plan)
{
    wfs_text_clear(&plan->name);
    wfs_text_clear(&plan->scratch);
}

static void replace_suffix(wfs_text *out, wfs_slice name, const char *cut, const char *suffix)
{
    wfs_text_reset(out);
    wfs_text_add(out, name.bytes, name.length - strlen(cut));
    wfs_text_puts(out, suffix);
}

const wfs_scheme *wfs_scheme_of(wfs_plan *plan, wfs_item *item)
{
    const wfs_tensor *info = &item->stored.info;
    plan->values = item;
    for (size_t i = 0; !wfs_is_scale_dtype(item->stored.dtype) && i < WFS_COUNT(schemes); i++) {
        if (!wfs_slice_ends(wfs_item_name(item), schemes[i]->suffix) ||
            !schemes[i]->recognises(plan))
            continue;
        replace_suffix(&plan->name, wfs_item_name(item), schemes[i]->suffix, schemes[i]->result);
        memcpy(plan->shape, info->shape, info->rank * sizeof(uint64_t));
        plan->rank = info->rank;
        plan->count = 0;
        plan->scaling = (wfs_scaling){.block_rows = 1, .rounding = WFS_DTYPE_F32};
        return schemes[i];
    }
    return NULL;
}

wfs_item *wfs_plan_sibling(wfs_plan *plan, const char *cut, const char *suffix)
{
    wfs_slice name = wfs_item_name(plan->values);
    if (!wfs_slice_ends(name, cut))
        return NULL;
    replace_suffix(&plan->scratch, name, cut, suffix);
    plan->name.failed |= plan->scratch.failed;
    return plan->scratch.failed
               ? NULL
               : wfs_draft_find(plan->draft, (wfs_slice){plan->scratch.data, plan->scratch.length});
}

wfs_item *wfs_plan_find_scales(wfs_plan *plan, bool *is_alone)
{
    static const char *const names[][2] = {
        {"", "_scale_inv"}, {"", "_scale"}, {"weight", "scale_weight"}, {"weight", "scale"}};
    wfs_item *found = NULL;
    *is_alone = true;
    for (size_t i = 0; i < WFS_COUNT(names); i++) {
        wfs_item *item = wfs_plan_sibling(plan, names[i][0], names[i][1]);
        *is_alone &= !item || !found;
        found = item ? item : found;
    }
    return found;
}

static bool is_scaled(const wfs_decoder *decoder)
{
    if (!wfs_is_composite(decoder))
        return false;
    return decoder->operation == WFS_OP_SCALE ||
           is_scaled(((const wfs_composite *)decoder)->parts->decoder);
}

static int add_data(wfs_plan *plan, wfs_item *item, wfs_data data, wfs_dtype dtype)
{
    if (is_scaled(data.decoder))
        return wfs_plan_doubt(plan, "%s has been dequantised already", item->stored.info.name);
    if (dtype && data.size)
        WFS_TRY(wfs_draft_widen(plan->draft, &data, dtype, plan->error));
    plan->parts[plan->count] = item;
    plan->operands[plan->count++] = data;
    return 0;
}

int wfs_plan_add(wfs_plan *plan, wfs_item *item, wfs_dtype dtype)
{
    return add_data(plan, item, wfs_data_of(&item->stored), dtype);
}

int wfs_plan_add_transposed(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, uint64_t rows,
                            uint64_t columns)
{
    wfs_data data = wfs_data_of(&item->stored);
    wfs_decoder decoder =
        data.decoder
            ? *data.decoder
            : wfs_decoder_new((wfs_extent){data.source_offset, data.size}, item->stored.dtype);
    if (decoder.operation || decoder.strides.rank)
        return wfs_plan_doubt(plan, "%s is cast, or is not stored in order",
                              item->stored.info.name);
    uint64_t matrices =
        data.size / wfs_dtype_describe(item->stored.dtype)->block_bytes / rows / columns;
    wfs_decoder_set_strides(&decoder, (uint64_t[]){matrices, columns, rows},
                            (uint64_t[]){rows * columns, 1, columns}, 3);
    if (!(data.decoder = wfs_pool_copy(&plan->draft->manifest->pool, &decoder, sizeof(decoder))))
        return wfs_fail_memory(plan->error);
    return add_data(plan, item, data, dtype);
}

int wfs_plan_config(wfs_plan *plan, json_t **config)
{
    return wfs_configs_find(plan->configs,
                            plan->draft->manifest->sources[plan->values->stored.source], config,
                            plan->error);
}
