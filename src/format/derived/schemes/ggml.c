/* ggml's blocks, which hold their own scales. llama.cpp multiplies by one more if there is a
 * tensor for it, as there is with NVFP4. */
#include "format/derived/among.h"
#include "format/derived/schemes/schemes.h"
#include "format/reader.h"

bool wfs_is_from_gguf(const wfs_plan *plan)
{
    return plan->home->names.manifest->format == wfs_gguf_reader.format;
}

/* Gemma's router and its experts have learnt parameters under the same name. */
static bool has_learnt_scale(const wfs_plan *plan)
{
    const wfs_manifest *home = plan->home->names.manifest;
    const wfs_manifest_tensor *stored = plan->stored.values;
    if (stored->dtype == WFS_DTYPE_NVFP4 ||
        !wfs_is_among(wfs_name_of(stored), "*.ffn_gate_inp.weight *.ffn_down_exps.weight"))
        return false;
    for (size_t i = 0; i < home->metadata_count; i++)
        if (strcmp(home->metadata[i].key, "general.architecture") == 0)
            return strstr(home->metadata[i].json, "gemma") != NULL;
    return false;
}

static const wfs_manifest_tensor *find_scale(const wfs_layer *layer)
{
    const wfs_manifest_tensor *scale = wfs_layer_sibling(layer, ".weight", ".scale");
    return scale ? scale : wfs_layer_sibling(layer, "", ".scale");
}

bool wfs_ggml_is_scaled(const wfs_plan *plan, const wfs_layer *layer)
{
    if (!wfs_is_from_gguf(plan) || layer->values->info.rank < 2)
        return false;
    const wfs_manifest_tensor *scale = find_scale(layer);
    return scale && wfs_factor_fits(layer->values, scale) && !has_learnt_scale(plan);
}

bool wfs_is_ggml(const wfs_plan *plan)
{
    wfs_dtype dtype = plan->values->stored.dtype;
    return !dtype || wfs_dtype_is_ggml(dtype) ||
           (wfs_is_scale_dtype(dtype) && wfs_ggml_is_scaled(plan, &plan->stored));
}

int wfs_plan_ggml(wfs_plan *plan)
{
    const wfs_manifest_tensor *values = &plan->values->stored;
    const wfs_manifest_tensor *found = find_scale(&plan->layer);
    if (values->dtype != WFS_DTYPE_F32 && !wfs_dtype_widens(values->dtype))
        return wfs_plan_doubt(plan, "%s has no decoder", values->info.dtype);
    if (has_learnt_scale(plan))
        plan->spared = "scale";
    if (!found || *plan->spared)
        return 0;
    if (!plan->home->names.manifest->format && values->dtype != WFS_DTYPE_NVFP4)
        return wfs_plan_doubt(plan,
                              "the metadata that explain %s are out of reach behind the mount",
                              found->info.name);
    wfs_item *scale = wfs_edit_find(plan->edit, wfs_name_of(found));
    if (!wfs_factor_fits(values, found))
        return wfs_plan_misfit(plan, scale);
    plan->scaling = wfs_factor_scaling(values, found);
    WFS_TRY(wfs_plan_add(plan, plan->values, values->dtype));
    return wfs_plan_add(plan, scale, WFS_DTYPE_F32);
}
