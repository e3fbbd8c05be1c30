/* The schemes whose values are floats of 8 or 4 bits. */
#include "format/derived/schemes.h"

#define MX_BLOCK 32
#define NV_BLOCK 16

static uint64_t count_of(const wfs_item *item)
{
    uint64_t elements = 0;
    wfs_shape_elements(item->stored.info.shape, item->stored.info.rank, &elements);
    return elements;
}

/* Bytes are powers of two. WFS_DTYPE_UNKNOWN if they can be no scales. */
static wfs_dtype scale_dtype(const wfs_item *scales)
{
    wfs_dtype dtype = scales->stored.dtype;
    if (dtype == WFS_DTYPE_U8 || dtype == WFS_DTYPE_F8_E8M0)
        return WFS_DTYPE_F8_E8M0;
    return wfs_is_scale_dtype(dtype) || dtype == WFS_DTYPE_F8_E4M3 ? dtype : WFS_DTYPE_UNKNOWN;
}

static int fail_scales(wfs_plan *plan, const wfs_item *scales)
{
    return wfs_plan_doubt(plan, "the type or the shape of %s does not fit it",
                          scales->stored.info.name);
}

static bool is_fp8(wfs_plan *plan)
{
    wfs_dtype dtype = plan->values->stored.dtype;
    const char *name = plan->values->stored.info.name;
    const char *last = strrchr(name, '.');
    return (dtype == WFS_DTYPE_F8_E4M3 || dtype == WFS_DTYPE_F8_E5M2 ||
            dtype == WFS_DTYPE_F8_E4M3FNUZ || dtype == WFS_DTYPE_F8_E5M2FNUZ) &&
           !strstr(last ? last : name, "scale");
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

/* The length of COUNT blocks along LENGTH, of which the last may be short; 0 if it is in doubt. */
static uint64_t block_length(uint64_t length, uint64_t count, uint64_t configured)
{
    if (!count || count > length)
        return 0;
    if (configured && wfs_divide_up(length, configured) == count)
        return configured;
    uint64_t power = 1;
    while (wfs_divide_up(length, power) > count)
        power *= 2;
    bool power_fits = wfs_divide_up(length, power) == count;
    if (count == 1 || length % count == 0)
        return count == 1 || !power_fits || power == length / count ? length / count : 0;
    return power_fits ? power : 0;
}

static int plan_blocks(wfs_plan *plan, const wfs_item *item)
{
    const wfs_tensor *scales = &item->stored.info;
    size_t rank = plan->rank;
    json_t *config;
    if (rank < 2 || scales->rank != rank ||
        memcmp(scales->shape, plan->shape, (rank - 2) * sizeof(uint64_t)) != 0)
        return fail_scales(plan, item);
    WFS_TRY(wfs_plan_config(plan, &config));
    const json_t *sizes = json_object_get(config, "weight_block_size");
    wfs_scaling *s = &plan->scaling;
    s->rows = plan->shape[rank - 2];
    s->columns = plan->shape[rank - 1];
    s->block_rows = block_length(s->rows, scales->shape[rank - 2],
                                 (uint64_t)json_integer_value(json_array_get(sizes, 0)));
    s->block_columns = block_length(s->columns, scales->shape[rank - 1],
                                    (uint64_t)json_integer_value(json_array_get(sizes, 1)));
    if (s->block_rows && s->block_columns)
        return 0;
    return wfs_plan_doubt(plan,
                          "the size of the blocks of %s is in doubt, and no weight_block_size in a "
                          "config.json settles it",
                          scales->name);
}

static int find_scales(wfs_plan *plan, wfs_item **scales)
{
    bool is_alone;
    *scales = wfs_plan_find_scales(plan, &is_alone);
    if (!*scales)
        return wfs_plan_doubt(
            plan, "no tensor beside it is named as its scales; if it needs none, cast it");
    if (!is_alone || wfs_plan_sibling(plan, "", "_zero_point"))
        return wfs_plan_doubt(
            plan, "several tensors beside it may be its scales, or it has a zero point");
    return scale_dtype(*scales) && count_of(*scales) ? 0 : fail_scales(plan, *scales);
}

static int plan_fp8(wfs_plan *plan)
{
    wfs_item *scales;
    WFS_TRY(find_scales(plan, &scales));
    if (is_by_prefix(plan, &scales->stored.info)) {
        plan->scaling.rows = count_of(scales);
        plan->scaling.columns = plan->scaling.block_columns =
            count_of(plan->values) / count_of(scales);
    } else {
        WFS_TRY(plan_blocks(plan, scales));
    }
    WFS_TRY(wfs_plan_add(plan, plan->values, plan->values->stored.dtype));
    return wfs_plan_add(plan, scales, scale_dtype(scales));
}

/* Pairs of E2M1 along each row. With a FACTOR for all the scales it is NVFP4, and otherwise MXFP4.
 */
static int plan_pairs(wfs_plan *plan, wfs_item *scales, wfs_item *factor, wfs_adjustment adjustment)
{
    uint64_t block = factor ? NV_BLOCK : MX_BLOCK;
    const wfs_tensor *info = &scales->stored.info;
    size_t last = plan->rank - 1;
    if (plan->rank && plan->values->stored.dtype != WFS_DTYPE_F4)
        plan->shape[last] *= 2;
    if (!plan->rank || info->rank != plan->rank ||
        memcmp(info->shape, plan->shape, last * sizeof(uint64_t)) != 0 ||
        plan->shape[last] % block || info->shape[last] != plan->shape[last] / block ||
        scale_dtype(scales) != (factor ? WFS_DTYPE_F8_E4M3 : WFS_DTYPE_F8_E8M0))
        return fail_scales(plan, scales);
    if (factor && (count_of(factor) != 1 || !wfs_is_scale_dtype(factor->stored.dtype)))
        return fail_scales(plan, factor);
    plan->scaling.rows = 1;
    plan->scaling.columns = plan->shape[last];
    plan->scaling.block_columns = block;
    plan->scaling.adjustment = factor ? adjustment : WFS_ADJUST_NOTHING;
    WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_F4));
    WFS_TRY(wfs_plan_add(plan, scales, scale_dtype(scales)));
    return factor ? wfs_plan_add(plan, factor, factor->stored.dtype) : 0;
}

static bool is_fp4(wfs_plan *plan)
{
    bool ignored;
    wfs_dtype dtype = plan->values->stored.dtype;
    if (dtype != WFS_DTYPE_U8 && dtype != WFS_DTYPE_I8 && dtype != WFS_DTYPE_F4)
        return false;
    const wfs_item *scales = wfs_plan_find_scales(plan, &ignored);
    return scales && (dtype == WFS_DTYPE_F4 || !wfs_is_scale_dtype(scales->stored.dtype));
}

static int plan_fp4(wfs_plan *plan)
{
    wfs_item *scales;
    WFS_TRY(find_scales(plan, &scales));
    return plan_pairs(plan, scales, wfs_plan_sibling(plan, "", "_scale_2"), WFS_ADJUST_MULTIPLY);
}

static bool is_packed(wfs_plan *plan)
{
    return wfs_plan_sibling(plan, "_packed", "_scale") != NULL;
}

/* As compressed-tensors names them. */
static int plan_packed(wfs_plan *plan)
{
    if (plan->values->stored.dtype != WFS_DTYPE_U8)
        return wfs_plan_doubt(plan, "weightfs does not know compressed-tensors' packed integers");
    return plan_pairs(plan, wfs_plan_sibling(plan, "_packed", "_scale"),
                      wfs_plan_sibling(plan, "_packed", "_global_scale"), WFS_ADJUST_DIVIDE);
}

static bool is_in_blocks(wfs_plan *plan)
{
    return plan->values->stored.dtype == WFS_DTYPE_U8 && plan->values->stored.info.rank >= 2 &&
           plan->values->stored.info.shape[plan->values->stored.info.rank - 1] == MX_BLOCK / 2;
}

/* gpt-oss has a dimension for the blocks. transformers, which names them with an underscore, also
 * transposes each expert's matrix when it dequantises. */
static int plan_in_blocks(wfs_plan *plan)
{
    wfs_item *scales = wfs_plan_sibling(plan, "blocks", "scales");
    if (!scales)
        return wfs_plan_doubt(plan, "its scales are missing");
    size_t rank = --plan->rank;
    if (scales->stored.info.rank != rank || scale_dtype(scales) != WFS_DTYPE_F8_E8M0 ||
        memcmp(scales->stored.info.shape, plan->shape, rank * sizeof(uint64_t)) != 0)
        return fail_scales(plan, scales);
    uint64_t inputs = plan->shape[rank - 1] *= MX_BLOCK;
    if (rank != 3 || !wfs_slice_ends(wfs_item_name(plan->values), "_blocks")) {
        plan->scaling = (wfs_scaling){1, inputs, 1, MX_BLOCK, .rounding = WFS_DTYPE_F32};
        WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_F4));
        return wfs_plan_add(plan, scales, WFS_DTYPE_F8_E8M0);
    }
    uint64_t outputs = plan->shape[2] = plan->shape[1];
    plan->shape[1] = inputs;
    plan->scaling = (wfs_scaling){
        inputs, outputs, MX_BLOCK, 1, WFS_PACKED_FP4_ACROSS, 4, .rounding = WFS_DTYPE_F32};
    WFS_TRY(wfs_plan_add_transposed(plan, plan->values, WFS_DTYPE_UNKNOWN, outputs, inputs / 2));
    return wfs_plan_add_transposed(plan, scales, WFS_DTYPE_F8_E8M0, outputs, inputs / MX_BLOCK);
}

const wfs_scheme wfs_scheme_fp8 = {"", "", is_fp8, plan_fp8};
const wfs_scheme wfs_scheme_fp4 = {"", "", is_fp4, plan_fp4};
const wfs_scheme wfs_scheme_packed = {"_packed", "", is_packed, plan_packed};
const wfs_scheme wfs_scheme_blocks = {"_blocks", "", is_in_blocks, plan_in_blocks};
const wfs_scheme wfs_scheme_dotted_blocks = {".blocks", "", is_in_blocks, plan_in_blocks};
