/* FP8 with a scale for the tensor, for each channel or expert, or for each block. */
#include "format/derived/schemes/schemes.h"
#include "format/reader.h"

wfs_dtype wfs_scales_dtype(const wfs_item *scales)
{
    wfs_dtype dtype = scales->stored.dtype;
    if (dtype == WFS_DTYPE_U8 || dtype == WFS_DTYPE_F8_E8M0)
        return WFS_DTYPE_F8_E8M0;
    return wfs_is_scale_dtype(dtype) || dtype == WFS_DTYPE_F8_E4M3 ? dtype : WFS_DTYPE_UNKNOWN;
}

int wfs_plan_find_scales(const wfs_plan *plan, wfs_item **scales)
{
    static const char *const words[] = {"weight_scale_inv", "weight_scale", "scale_weight",
                                        "scale"};
    *scales = NULL;
    for (size_t i = 0; i < WFS_COUNT(words); i++) {
        wfs_item *item = wfs_plan_part(plan, words[i]);
        if (item && *scales && item != *scales)
            return wfs_plan_doubt(plan, "several tensors beside it may be its scales: %s and %s",
                                  (*scales)->stored.info.name, item->stored.info.name);
        *scales = item ? item : *scales;
    }
    if (!*scales)
        return wfs_plan_doubt(plan, "no tensor beside it is named as its scales%s",
                              wfs_is_fp8(plan->values->stored.dtype) ? "; if it needs none, cast it"
                                                                     : "");
    if (!wfs_scales_dtype(*scales) || !wfs_count_of(&(*scales)->stored))
        return wfs_plan_misfit(plan, *scales);
    return 0;
}

bool wfs_is_scaled_fp8(const wfs_plan *plan)
{
    return wfs_is_fp8(plan->values->stored.dtype) &&
           wfs_slice_is(wfs_item_name(plan->values), plan->name.data);
}

/* One scale for each index of the first few dimensions: of none, a channel's, an expert's. */
static bool is_by_prefix(const wfs_plan *plan, const wfs_tensor *scales)
{
    size_t rank = scales->rank;
    while (rank && scales->shape[rank - 1] == 1)
        rank--;
    return rank <= plan->rank && memcmp(scales->shape, plan->shape, rank * sizeof(uint64_t)) == 0 &&
           (rank < plan->rank || rank < 2);
}

/* Some libraries store each expert as inputs by outputs, and its scales as if they did not. */
static bool may_be_transposed(const wfs_plan *plan, const wfs_tensor *scales)
{
    if (plan->rank != 3 || scales->rank < 2 || scales->shape[1] != plan->shape[2] ||
        plan->shape[2] == 1)
        return false;
    if (scales->rank == 2 || plan->shape[1] != plan->shape[2])
        return scales->rank == 2 || scales->shape[2] == 1;
    for (size_t i = 0; i < plan->claim_count; i++)
        if (strcmp(plan->claims[i].method, "fbgemm_fp8") == 0)
            return true;
    return false;
}

/* ONNX may have a vector of scales along any axis. */
static bool has_axis_in_graph(const wfs_plan *plan, const wfs_tensor *scales)
{
    if (plan->home->names.manifest->format != wfs_onnx_reader.format || scales->rank != 1)
        return false;
    for (size_t i = 1; i < plan->rank; i++)
        if (plan->shape[i] == scales->shape[0] && plan->shape[i] > 1)
            return true;
    return false;
}

/* The power of two that cuts LENGTH into COUNT blocks, of which the last may be short. 0 if there
 * is none, or if blocks of another length would come out even. */
static uint64_t usual_block(uint64_t length, uint64_t count)
{
    if (count == 1)
        return length;
    uint64_t power = 1;
    while (wfs_divide_up(length, power) > count)
        power *= 2;
    if (wfs_divide_up(length, power) != count || (length % count == 0 && length / count != power))
        return 0;
    return power;
}

static int plan_blocks(wfs_plan *plan, const wfs_item *item)
{
    const wfs_tensor *scales = &item->stored.info;
    size_t rank = plan->rank;
    if (rank < 2 || scales->rank != rank ||
        memcmp(scales->shape, plan->shape, (rank - 2) * sizeof(uint64_t)) != 0)
        return wfs_plan_misfit(plan, item);
    wfs_block size = {plan->shape[rank - 2], plan->shape[rank - 1]};
    wfs_block grid = {scales->shape[rank - 2], scales->shape[rank - 1]};
    wfs_block block = {0};
    /* Neither leaves room for doubt, and a model may have them beside its configured blocks. */
    bool is_by_column = grid.rows == 1 && grid.columns == size.columns;
    bool is_mxfp8 = wfs_scales_dtype(item) == WFS_DTYPE_F8_E8M0 && !plan->comfy_count &&
                    grid.rows == size.rows && grid.columns * WFS_MX_BLOCK == size.columns;
    if (!is_by_column && !is_mxfp8)
        WFS_TRY(wfs_plan_configured_block(plan, size, grid, &block));
    if (!block.rows)
        block =
            (wfs_block){usual_block(size.rows, grid.rows), usual_block(size.columns, grid.columns)};
    if (!block.rows || !block.columns)
        return wfs_plan_doubt(plan,
                              "the size of the blocks of %s is in doubt, and no weight_block_size "
                              "in a config.json settles it",
                              scales->name);
    plan->scaling = (wfs_scaling){size.rows, size.columns, block.rows, block.columns,
                                  .rounding = WFS_DTYPE_F32};
    return 0;
}

int wfs_plan_fp8(wfs_plan *plan)
{
    wfs_item *scales;
    WFS_TRY(wfs_plan_find_scales(plan, &scales));
    const wfs_tensor *info = &scales->stored.info;
    if (may_be_transposed(plan, info))
        return wfs_plan_doubt(plan, "%s may be for the rows of each expert or for its columns",
                              info->name);
    if (has_axis_in_graph(plan, info))
        return wfs_plan_doubt(plan, "only the graph says which axis %s lies along", info->name);
    if (is_by_prefix(plan, info)) {
        plan->scaling.rows = wfs_count_of(&scales->stored);
        plan->scaling.columns = plan->scaling.block_columns =
            wfs_count_of(&plan->values->stored) / plan->scaling.rows;
    } else {
        WFS_TRY(plan_blocks(plan, scales));
    }
    WFS_TRY(wfs_plan_add(plan, plan->values, plan->values->stored.dtype));
    return wfs_plan_add(plan, scales, wfs_scales_dtype(scales));
}
