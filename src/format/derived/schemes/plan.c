#include "format/derived/schemes/plan.h"

static void forget_layer(wfs_plan *plan)
{
    while (plan->comfy_count)
        json_decref(plan->comfy[--plan->comfy_count].settings);
    plan->claim_count = plan->count = plan->part_count = 0;
    plan->spared = "";
}

void wfs_plan_clear(wfs_plan *plan)
{
    forget_layer(plan);
    for (size_t i = 0; i < plan->home_count; i++) {
        wfs_names_clear(&plan->homes[i]->names);
        wfs_config_clear(&plan->homes[i]->config);
        free(plan->homes[i]);
    }
    free(plan->homes);
    wfs_names_clear(&plan->names);
    wfs_text_clear(&plan->name);
}

static wfs_home *find_home(wfs_plan *plan, const wfs_manifest *manifest)
{
    if (plan->home && plan->home->names.manifest == manifest)
        return plan->home;
    for (size_t i = 0; i < plan->home_count; i++)
        if (plan->homes[i]->names.manifest == manifest)
            return plan->homes[i];
    WFS_AUTOFREE wfs_home *home = calloc(1, sizeof(*home));
    if (!home || !wfs_grow(&plan->homes, plan->home_count, sizeof(wfs_home *)))
        return NULL;
    home->names.manifest = manifest;
    return plan->homes[plan->home_count++] = WFS_STEAL(home);
}

void wfs_plan_refresh(wfs_plan *plan)
{
    if (plan->named_at == plan->edit->namings)
        return;
    wfs_names_clear(&plan->names);
    plan->names = (wfs_names){plan->edit->manifest, plan->edit};
    plan->named_at = plan->edit->namings;
}

int wfs_plan_start(wfs_plan *plan, wfs_item *item)
{
    const wfs_tensor *info = &item->stored.info;
    forget_layer(plan);
    plan->values = item;
    if (!(plan->home = find_home(plan, item->origin.manifest)))
        return wfs_fail_memory(plan->error);
    plan->layer = wfs_layer_of(&plan->names, &item->stored);
    plan->stored = wfs_layer_of(&plan->home->names, item->origin.tensor);
    memcpy(plan->shape, info->shape, info->rank * sizeof(uint64_t));
    plan->rank = info->rank;
    plan->scaling = (wfs_scaling){.block_rows = 1, .rounding = WFS_DTYPE_F32};
    wfs_text_reset(&plan->name);
    wfs_text_add(&plan->name, plan->layer.stem.bytes, plan->layer.stem.length);
    wfs_text_puts(&plan->name, plan->layer.is_bare ? "" : "weight");
    if (plan->name.failed)
        return wfs_fail_memory(plan->error);
    return 0;
}

int wfs_plan_checked(const wfs_plan *plan, int result)
{
    if (plan->names.scratch.failed || plan->home->names.scratch.failed)
        return wfs_fail_memory(plan->error);
    return result;
}

int wfs_plan_read_config(wfs_plan *plan)
{
    wfs_home *home = plan->home;
    if (!home->has_config &&
        wfs_config_read(&home->config, home->names.manifest, plan->fileset, plan->error) < 0)
        home->config_error = *plan->error;
    home->has_config = true;
    if (home->config_error.code)
        return wfs_fail_with(plan->error, &home->config_error);
    return 0;
}

wfs_item *wfs_plan_part(const wfs_plan *plan, const char *word)
{
    const wfs_manifest_tensor *found = wfs_layer_find(&plan->layer, word);
    return found ? wfs_edit_find(plan->edit, wfs_name_of(found)) : NULL;
}

void wfs_plan_absorb(wfs_plan *plan, wfs_item *item)
{
    if (item && plan->part_count < WFS_MAX_PARTS)
        plan->parts[plan->part_count++] = item;
}

static bool is_scaled(const wfs_decoder *decoder)
{
    if (!wfs_is_composite(decoder))
        return false;
    return decoder->kind == WFS_OP_SCALE ||
           is_scaled(((const wfs_composite *)decoder)->parts->decoder);
}

static int add_data(wfs_plan *plan, wfs_item *item, wfs_data data, wfs_dtype dtype)
{
    const char *name = item->stored.info.name;
    if (is_scaled(data.decoder))
        return wfs_plan_doubt(plan, "%s has been dequantised already", name);
    if (wfs_item_is_cast(item) && item->stored.dtype != WFS_DTYPE_F32)
        return wfs_plan_doubt(plan, "an earlier step has cast %s; dequantize first", name);
    if (dtype && data.size)
        WFS_TRY(wfs_edit_widen(plan->edit, &data, dtype, plan->error));
    wfs_plan_absorb(plan, item);
    plan->operands[plan->count++] = data;
    return 0;
}

int wfs_plan_add(wfs_plan *plan, wfs_item *item, wfs_dtype dtype)
{
    return add_data(plan, item, wfs_data_of(&item->stored), dtype);
}

int wfs_plan_add_strided(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, const uint64_t *counts,
                         const uint64_t *steps, size_t rank)
{
    wfs_data data = wfs_data_of(&item->stored);
    wfs_decoder decoder =
        data.decoder
            ? *data.decoder
            : wfs_decoder_new((wfs_extent){data.source_offset, data.size}, item->stored.dtype);
    if (decoder.kind == WFS_OP_DIFFERENCE)
        return wfs_plan_doubt(
            plan, "%s has to be transposed, but lies in a difference; unpack that first",
            item->stored.info.name);
    if (wfs_decoder_has_operands(&decoder) || wfs_decoder_is_strided(&decoder))
        return wfs_plan_doubt(plan, "%s is cast, or is not stored in order",
                              item->stored.info.name);
    wfs_decoder_set_strides(&decoder, counts, steps, rank);
    if (!(data.decoder = wfs_pool_copy(&plan->edit->manifest->pool, &decoder, sizeof(decoder))))
        return wfs_fail_memory(plan->error);
    return add_data(plan, item, data, dtype);
}

int wfs_plan_add_transposed(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, uint64_t rows,
                            uint64_t columns)
{
    uint64_t matrices = wfs_count_of(&item->stored) / rows / columns;
    return wfs_plan_add_strided(plan, item, dtype, (uint64_t[]){matrices, columns, rows},
                                (uint64_t[]){rows * columns, 1, columns}, 3);
}

int wfs_plan_misfit(const wfs_plan *plan, const wfs_item *part)
{
    return wfs_plan_doubt(plan, "the type or the shape of %s does not fit it",
                          part->stored.info.name);
}

int wfs_plan_configured_block(const wfs_plan *plan, wfs_block size, wfs_block grid,
                              wfs_block *block)
{
    *block = (wfs_block){0};
    for (const wfs_claims *c = plan->claims; c < plan->claims + plan->claim_count; c++) {
        bool fits = !c->lists_blocks;
        for (size_t i = 0; i < c->block_count; i++) {
            wfs_block b = {wfs_min(c->blocks[i].rows, size.rows),
                           wfs_min(c->blocks[i].columns, size.columns)};
            if (wfs_divide_up(size.rows, b.rows) != grid.rows ||
                wfs_divide_up(size.columns, b.columns) != grid.columns)
                continue;
            if (block->rows && (block->rows != b.rows || block->columns != b.columns))
                return wfs_plan_doubt(plan, "%s gives it two sizes of block or group", c->place);
            *block = b;
            fits = true;
        }
        if (!fits)
            return wfs_plan_doubt(plan,
                                  "it has %ju by %ju scales for %ju by %ju values, which the "
                                  "weight_block_size, group_size or strategy in %s contradicts",
                                  (uintmax_t)grid.rows, (uintmax_t)grid.columns,
                                  (uintmax_t)size.rows, (uintmax_t)size.columns, c->place);
    }
    return 0;
}
