/* The schemes whose values are packed into words of 32 bits: MLX's, GPTQ's and AWQ's. */
#include "format/derived/schemes.h"

static bool has_shape(const wfs_item *item, wfs_dtype dtype, uint64_t rows, uint64_t columns)
{
    const wfs_tensor *info = &item->stored.info;
    return item->stored.dtype == dtype && info->rank == 2 && info->shape[0] == rows &&
           info->shape[1] == columns;
}

static uint64_t number_in(const json_t *config, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(config, key));
}

static bool says(const json_t *config, const char *key, const char *word)
{
    const char *value = json_string_value(json_object_get(config, key));
    return value && strcasecmp(value, word) == 0;
}

static bool is_mlx(wfs_plan *plan)
{
    return plan->values->stored.dtype == WFS_DTYPE_U32;
}

/* The configuration for this layer, which is known by its name in the file. */
static int find_mlx_config(wfs_plan *plan, json_t **config)
{
    WFS_TRY(wfs_plan_config(plan, config));
    const char *origin = plan->values->origin;
    const char *key;
    json_t *value;
    json_object_foreach(*config, key, value)
    {
        size_t length = strlen(key);
        if (json_is_object(value) &&
            (!origin || (!strncmp(origin, key, length) && !strcmp(origin + length, ".weight")))) {
            *config = origin ? value : NULL;
            break;
        }
    }
    return 0;
}

/* The shapes give only the product of the bits and the group's size. */
static int find_mlx_bits(wfs_plan *plan, uint64_t product, uint64_t *bits)
{
    static const uint8_t all_bits[] = {2, 3, 4, 5, 6, 8};
    json_t *config;
    WFS_TRY(find_mlx_config(plan, &config));
    uint64_t configured = number_in(config, "bits");
    size_t found = 0;
    for (size_t i = 0; i < WFS_COUNT(all_bits); i++) {
        uint64_t group = product % all_bits[i] ? 0 : product / all_bits[i];
        if (configured
                ? configured == all_bits[i] && group && group == number_in(config, "group_size")
                : group == 32 || group == 64 || group == 128) {
            *bits = all_bits[i];
            found++;
        }
    }
    return found == 1 ? 0
                      : wfs_plan_doubt(plan, "its bits and its group_size are in doubt, and no "
                                             "config.json beside its file settles them");
}

/* Without biases, by the bits that share a scale: nvfp4, mxfp4 or mxfp8. */
static int plan_mlx_floats(wfs_plan *plan, wfs_item *scales, uint64_t product, uint64_t groups)
{
    if (product != 64 && product != 128 && product != 256)
        return wfs_plan_doubt(plan, "the shape of %s does not fit it", scales->stored.info.name);
    plan->scaling.block_columns = product == 64 ? 16 : 32;
    plan->shape[plan->rank - 1] = plan->scaling.columns = groups * plan->scaling.block_columns;
    WFS_TRY(wfs_plan_add(plan, plan->values, product == 256 ? WFS_DTYPE_F8_E4M3 : WFS_DTYPE_F4));
    return wfs_plan_add(plan, scales, product == 64 ? WFS_DTYPE_F8_E4M3 : WFS_DTYPE_F8_E8M0);
}

static int plan_mlx(wfs_plan *plan)
{
    wfs_item *scales = wfs_plan_sibling(plan, "weight", "scales");
    wfs_item *biases = wfs_plan_sibling(plan, "weight", "biases");
    const wfs_tensor *info = scales ? &scales->stored.info : NULL;
    size_t last = plan->rank - 1;
    if (!info || !plan->rank || info->rank != plan->rank ||
        memcmp(info->shape, plan->shape, last * sizeof(uint64_t)) != 0 || !info->shape[last] ||
        plan->shape[last] * 32 % info->shape[last])
        return wfs_plan_doubt(plan, "its scales are missing, or their shape does not fit it");
    uint64_t product = plan->shape[last] * 32 / info->shape[last];
    wfs_dtype dtype = scales->stored.dtype;
    plan->scaling.rows = 1;
    if (dtype == WFS_DTYPE_U8 && !biases)
        return plan_mlx_floats(plan, scales, product, info->shape[last]);
    if (!biases || !wfs_is_scale_dtype(dtype) || biases->stored.dtype != dtype ||
        biases->stored.info.size != info->size)
        return wfs_plan_doubt(plan, "its biases are missing, or are not like its scales");
    uint64_t bits = 1;
    WFS_TRY(find_mlx_bits(plan, product, &bits));
    plan->shape[last] = plan->shape[last] * 32 / bits;
    plan->scaling = (wfs_scaling){1,
                                  plan->shape[last],
                                  1,
                                  product / bits,
                                  WFS_PACKED_ALONG,
                                  (uint8_t)bits,
                                  WFS_ADJUST_ADD,
                                  .rounding = dtype};
    WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_UNKNOWN));
    WFS_TRY(wfs_plan_add(plan, scales, dtype));
    return wfs_plan_add(plan, biases, dtype);
}

static bool is_qweight(wfs_plan *plan)
{
    return true;
}

/* GPTQ's first format stores each zero point less one, and only the configuration tells. */
static int plan_gptq(wfs_plan *plan, const json_t *config, const wfs_item *groups, uint64_t count)
{
    wfs_scaling *s = &plan->scaling;
    bool is_second =
        says(config, "checkpoint_format", "gptq_v2") || says(config, "format", "gptq_v2");
    const char *key = json_object_get(config, "checkpoint_format") ? "checkpoint_format" : "format";
    if (!config ||
        (json_object_get(config, "quant_method") && !says(config, "quant_method", "gptq") &&
         !says(config, "quant_method", "auto-round")) ||
        (json_object_get(config, key) && !is_second && !says(config, key, "gptq")))
        return wfs_plan_doubt(plan,
                              "its zero points are in doubt, since no config.json or "
                              "quantize_config.json beside its file calls it gptq or gptq_v2");
    s->adjustment = is_second ? WFS_ADJUST_SUBTRACT : WFS_ADJUST_SUBTRACT_NEXT;
    s->has_groups = groups != NULL;
    if (groups ? groups->stored.dtype != WFS_DTYPE_I32 || groups->stored.info.size != s->columns * 4
               : json_is_true(json_object_get(config, "desc_act")) && count > 1)
        return wfs_plan_doubt(plan, "its g_idx is missing, or does not fit it");
    return 0;
}

/* Both store a matrix of inputs by outputs. GPTQ packs its columns, and AWQ its rows. */
static int plan_qweight(wfs_plan *plan)
{
    wfs_item *scales = wfs_plan_sibling(plan, "qweight", "scales");
    wfs_item *zeros = wfs_plan_sibling(plan, "qweight", "qzeros");
    wfs_item *groups = wfs_plan_sibling(plan, "qweight", "g_idx");
    if (!scales || !zeros || plan->rank != 2 || scales->stored.info.rank != 2 ||
        zeros->stored.info.rank != 2 || !wfs_is_scale_dtype(scales->stored.dtype) ||
        !scales->stored.info.size || plan->values->stored.dtype != WFS_DTYPE_I32)
        return wfs_plan_doubt(
            plan,
            "it lacks the scales and qzeros that GPTQ and AWQ have, or is not in their types");
    uint64_t count = scales->stored.info.shape[0];
    uint64_t outputs = scales->stored.info.shape[1];
    uint64_t words = zeros->stored.info.shape[1];
    uint64_t bits = words * 32 / outputs;
    uint64_t stored[2] = {plan->shape[0], plan->shape[1]};
    bool is_awq = stored[1] == words && bits == 4 && !groups;
    json_t *config;
    WFS_TRY(wfs_plan_config(plan, &config));
    if (!has_shape(zeros, WFS_DTYPE_I32, count, words) || bits * outputs != words * 32 ||
        bits < 2 || bits > 8 ||
        (is_awq ? json_object_get(config, "version") && !says(config, "version", "gemm") &&
                      says(config, "quant_method", "awq")
                : stored[1] != outputs || stored[0] * 32 % bits))
        return wfs_plan_doubt(plan, "its layout is neither GPTQ's nor that of AWQ's GEMM");
    uint64_t inputs = is_awq ? stored[0] : stored[0] * 32 / bits;
    uint64_t group = number_in(config, "group_size");
    if (!group || wfs_divide_up(inputs, group) != count)
        group = inputs % count && !groups ? 0 : wfs_divide_up(inputs, count);
    if (!group || wfs_divide_up(inputs, group) != count)
        return wfs_plan_doubt(plan, "the size of its groups is in doubt");
    plan->scaling = (wfs_scaling){outputs,
                                  inputs,
                                  1,
                                  group,
                                  is_awq ? WFS_PACKED_AWQ : WFS_PACKED_ALONG,
                                  (uint8_t)bits,
                                  WFS_ADJUST_SUBTRACT,
                                  .rounding = scales->stored.dtype};
    plan->shape[0] = outputs;
    plan->shape[1] = inputs;
    WFS_TRY(is_awq ? 0 : plan_gptq(plan, config, groups, count));
    WFS_TRY(wfs_plan_add_transposed(plan, plan->values, WFS_DTYPE_UNKNOWN, stored[0], stored[1]));
    WFS_TRY(wfs_plan_add_transposed(plan, scales, scales->stored.dtype, count, outputs));
    WFS_TRY(wfs_plan_add_transposed(plan, zeros, WFS_DTYPE_UNKNOWN, count, words));
    return groups ? wfs_plan_add(plan, groups, WFS_DTYPE_UNKNOWN) : 0;
}

/* Integers with something beside them that a scheme of some other library's would have. */
static bool is_other(wfs_plan *plan)
{
    static const char *const signs[][2] = {{"", ".absmax"},     {"", ".quant_state.absmax"},
                                           {"", ".SCB"},        {"weight", "SCB"},
                                           {"", ".scale"},      {"qdata", "scale"},
                                           {"_data", "_scale"}, {"_quantized", "_scale"},
                                           {"W_q", "scale"},    {"q_weight", "q_scale"}};
    bool ignored;
    wfs_dtype dtype = plan->values->stored.dtype;
    if (dtype == WFS_DTYPE_F64 || dtype == WFS_DTYPE_I64 || dtype == WFS_DTYPE_BOOL ||
        dtype >= WFS_DTYPE_C128)
        return false;
    for (size_t i = 0; i < WFS_COUNT(signs); i++)
        if (wfs_plan_sibling(plan, signs[i][0], signs[i][1]))
            return true;
    return wfs_plan_find_scales(plan, &ignored) != NULL;
}

static int plan_other(wfs_plan *plan)
{
    return wfs_plan_doubt(plan, "it has scales beside it, in a scheme that weightfs does not know");
}

const wfs_scheme wfs_scheme_mlx = {"weight", "weight", is_mlx, plan_mlx};
const wfs_scheme wfs_scheme_qweight = {"qweight", "weight", is_qweight, plan_qweight};
const wfs_scheme wfs_scheme_other = {"", "", is_other, plan_other};
