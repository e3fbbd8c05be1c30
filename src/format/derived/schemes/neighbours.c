#include "format/derived/schemes/neighbours.h"

#include "format/derived/among.h"

/* They are added to the layer's output, or are about attention's cache or a router. */
static const char harmless[] =
    "bias q_scale k_scale v_scale kv_scale k_bias v_bias k_zero_point v_zero_point "
    "prob_output_scale input_min input_max output_min output_max e_score_correction_bias "
    "expert_bias tid2eid input_zero_point output_zero_point weight_quantizer._amax";

/* They say how to round the activations. One for each channel would rather rescale them. */
static const char activation_scales[] =
    "input_scale input_scale_2 input_global_scale input_scale_ub input_amax scale_input "
    "activation_scale act_scale output_scale input_quantizer._amax output_quantizer._amax "
    "weight.input_scale";

static wfs_slice word_of(const wfs_layer *layer, wfs_slice name)
{
    size_t skipped = wfs_min(layer->stem.length + strlen(layer->joint), name.length);
    return (wfs_slice){name.bytes + skipped, name.length - skipped};
}

/* It may have another name by now, or an `add` may have put another in its place. */
static bool is_part(const wfs_plan *plan, const wfs_manifest_tensor *tensor, wfs_slice word)
{
    for (size_t i = 0; i < plan->part_count; i++) {
        const wfs_item *part = plan->parts[i];
        wfs_slice own = word_of(&plan->layer, wfs_item_name(part));
        if (tensor == &part->stored || tensor == part->origin.tensor ||
            (own.length == word.length && memcmp(own.bytes, word.bytes, word.length) == 0))
            return true;
    }
    return false;
}

static bool is_for_each_channel(const wfs_plan *plan, const wfs_manifest_tensor *scales)
{
    uint64_t count = wfs_count_of(scales);
    if (count == 1 || plan->rank < 2 || (plan->rank > 2 && count == plan->shape[0]))
        return false;
    return count % wfs_max(plan->shape[plan->rank - 1], 1) == 0 ||
           count == plan->shape[plan->rank - 2];
}

/* A module below this one, such as cls.output below cls, or any tensor at all beside a `weight`
 * whose layer has no name. ggml's blocks mean the same whatever modules there are. */
static bool is_of_another_layer(const wfs_layer *layer, wfs_slice word)
{
    if (layer->stem.length)
        return wfs_dtype_is_ggml(layer->values->dtype) && wfs_is_among(word, "*.weight *.bias");
    if (wfs_is_among(word, "weight.* weight_*"))
        return false;
    return wfs_module_of(word).length || !wfs_is_named_as_part(word);
}

static int check_tensor(wfs_plan *plan, const wfs_layer *layer, const wfs_named *named)
{
    const wfs_manifest_tensor *tensor = named->tensor;
    wfs_slice word = word_of(layer, named->name);
    if (tensor == layer->values || is_part(plan, tensor, word) || wfs_is_among(word, harmless) ||
        wfs_is_among(word, plan->spared) || is_of_another_layer(layer, word))
        return 0;
    if (wfs_is_among(word, activation_scales) && !is_for_each_channel(plan, tensor))
        return 0;
    if (wfs_is_among(word, layer->is_bare ? "zero_point" : "weight_zero_point")) {
        bool is_zero;
        WFS_TRY(wfs_layer_holds_only(layer, tensor, 0, &is_zero, plan->error));
        if (!is_zero)
            return wfs_plan_doubt(plan, "it has a zero point, %s", tensor->info.name);
        if (layer == &plan->layer)
            wfs_plan_absorb(plan, wfs_edit_find(plan->edit, named->name));
        return 0;
    }
    if (layer == &plan->stored)
        return wfs_plan_doubt(plan,
                              "it is stored with %s, which is no longer beside it and may bear on "
                              "its values; dequantize before that is dropped or renamed",
                              tensor->info.name);
    return wfs_plan_doubt(plan, "weightfs does not know what %s does to its values",
                          tensor->info.name);
}

static int check_list(wfs_plan *plan, const wfs_layer *layer, const char *joint)
{
    size_t count;
    const wfs_named *list = wfs_layer_list(layer, joint, &count);
    for (size_t i = 0; i < count; i++)
        if (layer == &plan->stored || wfs_edit_find(plan->edit, list[i].name))
            WFS_TRY(check_tensor(plan, layer, &list[i]));
    return 0;
}

/* AWQ multiplies a layer's columns by scales that the activation before it then divides by. */
static int check_activation(wfs_plan *plan, const wfs_layer *layer)
{
    const wfs_names *names = layer->names;
    wfs_slice module = wfs_module_of(wfs_name_of(layer->values));
    if (!module.length || !plan->rank)
        return 0;
    wfs_slice parent = wfs_module_of((wfs_slice){module.bytes, module.length - 1});
    uint32_t found = wfs_table_get(&names->activations, parent.bytes, parent.length);
    if (found == WFS_ABSENT)
        return 0;
    const wfs_manifest_tensor *scales = names->sorted[found].tensor;
    if (scales->info.rank != 1 || scales->info.shape[0] != plan->shape[plan->rank - 1])
        return 0;
    bool changes_nothing;
    WFS_TRY(wfs_layer_holds_only(layer, scales, 1, &changes_nothing, plan->error));
    if (changes_nothing)
        return 0;
    return wfs_plan_doubt(plan, "its input is divided by %s, so its values are wrong alone",
                          scales->info.name);
}

static int check_layer(wfs_plan *plan, const wfs_layer *layer)
{
    WFS_TRY(wfs_names_index(layer->names, plan->error));
    WFS_TRY(check_list(plan, layer, layer->joint));
    if (*layer->joint == '_')
        WFS_TRY(check_list(plan, layer, "."));
    return check_activation(plan, layer);
}

int wfs_plan_check_neighbours(wfs_plan *plan)
{
    WFS_TRY(check_layer(plan, &plan->layer));
    return plan->values->origin.is_dequantised ? 0 : check_layer(plan, &plan->stored);
}

int wfs_plan_check_alone(wfs_plan *plan)
{
    plan->part_count = 0;
    plan->spared = "comfy_quant";
    int result = wfs_plan_check_neighbours(plan);
    plan->part_count = 0;
    plan->spared = "";
    return result;
}
