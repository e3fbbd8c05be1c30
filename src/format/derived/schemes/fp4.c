/* Pairs of E2M1 in bytes, the first in the low bits: MXFP4, and NVFP4 with its one more factor. */
#include "format/derived/schemes/schemes.h"

static bool ends(const wfs_plan *plan, const char *suffix)
{
    return wfs_slice_ends(wfs_item_name(plan->values), suffix);
}

bool wfs_is_packed_mxfp4(const wfs_plan *plan)
{
    return ends(plan, "_packed") && plan->values->stored.dtype == WFS_DTYPE_U8;
}

bool wfs_is_packed_nvfp4(const wfs_plan *plan)
{
    return wfs_is_packed_mxfp4(plan) && wfs_plan_part(plan, "weight_global_scale");
}

bool wfs_is_mxfp4(const wfs_plan *plan)
{
    wfs_dtype dtype = plan->values->stored.dtype;
    wfs_item *scales;
    if (dtype != WFS_DTYPE_U8 && dtype != WFS_DTYPE_I8 && dtype != WFS_DTYPE_F4)
        return false;
    return wfs_slice_is(wfs_item_name(plan->values), plan->name.data) &&
           wfs_plan_find_scales(plan, &scales) == 0 && !wfs_is_scale_dtype(scales->stored.dtype);
}

bool wfs_is_nvfp4(const wfs_plan *plan)
{
    return wfs_is_mxfp4(plan) && wfs_plan_part(plan, "weight_scale_2");
}

/* A model's blocks of FP8 say nothing of its layers of four bits, but groups in a row do. */
static int check_group(const wfs_plan *plan, uint64_t group)
{
    for (const wfs_claims *c = plan->claims; c < plan->claims + plan->claim_count; c++) {
        bool has_other = false;
        bool has_this = false;
        for (size_t i = 0; i < c->block_count; i++) {
            has_other |= c->blocks[i].rows == 1;
            has_this |= c->blocks[i].rows == 1 && c->blocks[i].columns == group;
        }
        if (has_other && !has_this)
            return wfs_plan_doubt(plan,
                                  "it has groups of %ju, which the group_size in %s "
                                  "contradicts",
                                  (uintmax_t)group, c->place);
    }
    return 0;
}

static int plan_pairs(wfs_plan *plan, wfs_item *factor, wfs_adjustment adjustment)
{
    wfs_item *scales;
    WFS_TRY(wfs_plan_find_scales(plan, &scales));
    uint64_t block = factor ? WFS_NV_BLOCK : WFS_MX_BLOCK;
    const wfs_tensor *info = &scales->stored.info;
    size_t last = plan->rank - 1;
    if (plan->rank && plan->values->stored.dtype != WFS_DTYPE_F4)
        plan->shape[last] *= 2;
    if (!plan->rank || info->rank != plan->rank ||
        memcmp(info->shape, plan->shape, last * sizeof(uint64_t)) != 0 ||
        plan->shape[last] % block || info->shape[last] != plan->shape[last] / block ||
        wfs_scales_dtype(scales) != (factor ? WFS_DTYPE_F8_E4M3 : WFS_DTYPE_F8_E8M0))
        return wfs_plan_misfit(plan, scales);
    if (factor && (wfs_count_of(&factor->stored) != 1 || !wfs_is_scale_dtype(factor->stored.dtype)))
        return wfs_plan_misfit(plan, factor);
    WFS_TRY(check_group(plan, block));
    plan->scaling.rows = 1;
    plan->scaling.columns = plan->shape[last];
    plan->scaling.block_columns = block;
    plan->scaling.adjustment = adjustment;
    WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_F4));
    WFS_TRY(wfs_plan_add(plan, scales, wfs_scales_dtype(scales)));
    if (factor)
        return wfs_plan_add(plan, factor, factor->stored.dtype);
    return 0;
}

int wfs_plan_mxfp4(wfs_plan *plan)
{
    return plan_pairs(plan, NULL, WFS_ADJUST_NOTHING);
}

int wfs_plan_nvfp4(wfs_plan *plan)
{
    return plan_pairs(plan, wfs_plan_part(plan, "weight_scale_2"), WFS_ADJUST_MULTIPLY);
}

int wfs_plan_packed_nvfp4(wfs_plan *plan)
{
    return plan_pairs(plan, wfs_plan_part(plan, "weight_global_scale"), WFS_ADJUST_DIVIDE);
}

bool wfs_is_gpt_oss(const wfs_plan *plan)
{
    return (ends(plan, "_blocks") || ends(plan, ".blocks")) &&
           plan->values->stored.dtype == WFS_DTYPE_U8 && plan->rank >= 2 &&
           plan->shape[plan->rank - 1] == WFS_MX_BLOCK / 2;
}

/* gpt-oss has a dimension for the blocks. transformers, which names them with an underscore, also
 * transposes each expert's matrix when it dequantises. */
int wfs_plan_gpt_oss(wfs_plan *plan)
{
    wfs_item *scales = wfs_plan_part(plan, "scales");
    if (!scales)
        return wfs_plan_doubt(plan, "its scales are missing");
    size_t rank = --plan->rank;
    if (scales->stored.info.rank != rank || wfs_scales_dtype(scales) != WFS_DTYPE_F8_E8M0 ||
        memcmp(scales->stored.info.shape, plan->shape, rank * sizeof(uint64_t)) != 0)
        return wfs_plan_misfit(plan, scales);
    uint64_t inputs = plan->shape[rank - 1] *= WFS_MX_BLOCK;
    if (rank != 3 || !ends(plan, "_blocks")) {
        plan->scaling = (wfs_scaling){1, inputs, 1, WFS_MX_BLOCK, .rounding = WFS_DTYPE_F32};
        WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_F4));
        return wfs_plan_add(plan, scales, WFS_DTYPE_F8_E8M0);
    }
    uint64_t outputs = plan->shape[2] = plan->shape[1];
    plan->shape[1] = inputs;
    plan->scaling = (wfs_scaling){
        inputs, outputs, WFS_MX_BLOCK, 1, WFS_PACKED_FP4_ACROSS, 4, .rounding = WFS_DTYPE_F32};
    WFS_TRY(wfs_plan_add_transposed(plan, plan->values, WFS_DTYPE_UNKNOWN, outputs, inputs / 2));
    return wfs_plan_add_transposed(plan, scales, WFS_DTYPE_F8_E8M0, outputs, inputs / WFS_MX_BLOCK);
}
