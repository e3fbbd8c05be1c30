#include "format/derived/schemes/signs.h"

#include "format/derived/among.h"
#include "format/derived/schemes/neighbours.h"
#include "format/derived/schemes/schemes.h"
#include "format/derived/schemes/settings.h"

/* What to cut from the name of the values, and what to put in its place. */
typedef const char *const sibling[2];

/* These mean scales whatever type the values have. */
static sibling sure_signs[] = {
    {"", "_scale_inv"},    {"weight", "weight_scale"},  {"_proj", "_proj_scale"},
    {"", "_weight_scale"}, {"weight", "scale_weight"},  {"weight", "weight_global_scale"},
    {"", ".absmax"},       {"", ".quant_state.absmax"}, {"", ".SCB"},
    {"weight", "SCB"},     {"qweight", "scales"},       {"_packed", "_scale"},
};

/* Beside floats of 16 bits or more, these may be parameters of their own. */
static sibling other_signs[] = {
    {"", "_scale"},           {"", ".scale"},     {"", "_scales"},         {"weight", "scale"},
    {"weight", "scales"},     {"qdata", "scale"}, {"_data", "_scale"},     {"blocks", "scales"},
    {"_quantized", "_scale"}, {"W_q", "scale"},   {"q_weight", "q_scale"},
};

static const wfs_manifest_tensor *find_any(const wfs_layer *layer, sibling *signs, size_t count)
{
    const wfs_manifest_tensor *found = NULL;
    for (size_t i = 0; !found && i < count; i++)
        found = wfs_layer_sibling(layer, signs[i][0], signs[i][1]);
    return found;
}

/* Floats beside scales are codes that were cast, or weights that have had the scales applied. */
static int judge_floats(wfs_plan *plan, const wfs_layer *layer, bool *is_quantised)
{
    const wfs_manifest_tensor *scales = find_any(layer, sure_signs, WFS_COUNT(sure_signs));
    const wfs_manifest_tensor *grid = wfs_layer_sibling(layer, "weight", "scale");
    if (!scales && grid && grid->info.rank >= 2 && grid->info.rank == layer->values->info.rank &&
        layer->values->info.rank < 4)
        scales = grid;
    if (!scales) {
        *is_quantised = wfs_ggml_is_scaled(plan, layer);
        return 0;
    }
    bool changes_nothing;
    WFS_TRY(wfs_layer_holds_only(layer, scales, 1, &changes_nothing, plan->error));
    *is_quantised = !changes_nothing;
    if (changes_nothing)
        return 0;
    WFS_TRY(wfs_plan_read_config(plan));
    const wfs_config *config = &plan->home->config;
    for (size_t i = 0; i < config->count; i++) {
        const char *method = wfs_section_method(&config->sections[i]);
        wfs_claims *claims = &plan->home->claims[i];
        if (method && !claims->method)
            WFS_TRY(wfs_section_understand(&config->sections[i], method, claims, plan->error));
        *is_quantised &= !claims->is_dense;
    }
    return 0;
}

static int has_unknown_method(wfs_plan *plan, bool *has)
{
    const wfs_config *config = &plan->home->config;
    if (!plan->home->names.manifest->format)
        return 0;
    WFS_TRY(wfs_plan_read_config(plan));
    for (size_t i = 0; i < config->count; i++) {
        const char *method = wfs_section_method(&config->sections[i]);
        *has |= method && !wfs_method_find(method);
    }
    return 0;
}

/* Integers are also masks, positions and tables of tokens. */
static int judge_integers(wfs_plan *plan, const wfs_layer *layer, bool *is_quantised)
{
    const wfs_manifest_tensor *values = layer->values;
    wfs_slice module = wfs_module_of(wfs_name_of(values));
    wfs_slice leaf = wfs_leaf_of(wfs_name_of(values));
    bool is_byte = values->dtype == WFS_DTYPE_U8 || values->dtype == WFS_DTYPE_I8;
    *is_quantised = values->part_of == WFS_WHOLE_QUANTISED ||
                    wfs_is_among(leaf, "*qweight *weight_packed q_weight W_q trellis");
    if (*is_quantised || values->info.rank < 2 || wfs_is_from_gguf(plan) ||
        wfs_is_among(leaf, "bias *mask* *position* *_ids tid2eid"))
        return 0;
    if (is_byte)
        *is_quantised = wfs_is_among(leaf, "*weight *_proj *blocks *_packed *qdata");
    else
        *is_quantised = values->dtype == WFS_DTYPE_U32 && wfs_is_among(leaf, "*weight");
    WFS_TRY(wfs_names_index(layer->names, plan->error));
    *is_quantised |=
        wfs_table_get(&layer->names->scales, module.bytes, module.length) != WFS_ABSENT;
    return *is_quantised ? 0 : has_unknown_method(plan, is_quantised);
}

static int judge(wfs_plan *plan, const wfs_layer *layer, bool *is_quantised)
{
    const wfs_manifest_tensor *values = layer->values;
    wfs_dtype dtype = values->dtype;
    *is_quantised = dtype ? wfs_dtype_describe(dtype)->block_elements > 1 : !values->numpy_dtype;
    if (*is_quantised || !dtype || dtype == WFS_DTYPE_BOOL || wfs_dtype_is_complex(dtype))
        return 0;
    if (wfs_is_scale_dtype(dtype) || dtype == WFS_DTYPE_F64)
        return judge_floats(plan, layer, is_quantised);
    *is_quantised = find_any(layer, sure_signs, WFS_COUNT(sure_signs));
    if (*is_quantised || dtype == WFS_DTYPE_I64 || dtype == WFS_DTYPE_U64)
        return 0;
    *is_quantised = find_any(layer, other_signs, WFS_COUNT(other_signs));
    if (*is_quantised || wfs_is_named_as_part(wfs_leaf_of(wfs_name_of(values))))
        return 0;
    *is_quantised = wfs_is_fp8(dtype);
    return *is_quantised ? 0 : judge_integers(plan, layer, is_quantised);
}

int wfs_plan_is_plain_fp8(wfs_plan *plan, bool *is_plain)
{
    *is_plain = false;
    if (!wfs_is_fp8(plan->values->stored.dtype) && !wfs_is_fp8(plan->stored.values->dtype))
        return 0;
    int result = wfs_plan_check_alone(plan);
    *is_plain = result == 0;
    return wfs_plan_checked(plan, result == -EIO ? 0 : result);
}

static int judge_both(wfs_plan *plan, bool *is_quantised)
{
    WFS_TRY(judge(plan, &plan->layer, is_quantised));
    if (*is_quantised || plan->values->origin.is_dequantised)
        return 0;
    bool is_plain;
    WFS_TRY(wfs_plan_is_plain_fp8(plan, &is_plain));
    return is_plain ? 0 : judge(plan, &plan->stored, is_quantised);
}

int wfs_plan_is_quantised(wfs_plan *plan, bool *is_quantised)
{
    return wfs_plan_checked(plan, judge_both(plan, is_quantised));
}

int wfs_plan_refuse_quantised(wfs_plan *plan, wfs_item *item)
{
    bool is_quantised;
    bool is_plain = false;
    wfs_plan_refresh(plan);
    WFS_TRY(wfs_plan_start(plan, item));
    WFS_TRY(wfs_plan_is_quantised(plan, &is_quantised));
    if (is_quantised)
        WFS_TRY(wfs_plan_is_plain_fp8(plan, &is_plain));
    if (is_quantised && !is_plain)
        return wfs_plan_doubt(plan, "%s is quantised; `dequantize` it first",
                              item->stored.info.name);
    return 0;
}
