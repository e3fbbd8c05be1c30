#include "format/derived/schemes/table.h"

#include "format/derived/among.h"
#include "format/derived/schemes/neighbours.h"
#include "format/derived/schemes/schemes.h"
#include "format/derived/schemes/settings.h"

typedef struct scheme {
    const char *name;
    wfs_kind kind;
    const char *usual_method; /* for settings that name none */
    const char *other_methods;
    bool (*recognises)(const wfs_plan *plan);
    int (*make_plan)(wfs_plan *plan);
} scheme;

/* The first that recognises a layer has it. */
static const scheme schemes[] = {
    {"ComfyUI's NVFP4", WFS_KIND_NVFP4, "ComfyUI", "", wfs_is_comfy_nvfp4, wfs_plan_comfy_nvfp4},
    {"ComfyUI's MXFP8", WFS_KIND_TILED_MXFP8, "ComfyUI", "", wfs_is_comfy_mxfp8,
     wfs_plan_comfy_mxfp8},
    {"AWQ", WFS_KIND_AWQ, "awq", "auto-round", wfs_is_awq, wfs_plan_awq},
    {"GPTQ", WFS_KIND_GPTQ, "gptq", "auto-round", wfs_is_gptq, wfs_plan_gptq},
    {"packed NVFP4", WFS_KIND_NVFP4, "compressed-tensors", "auto-round", wfs_is_packed_nvfp4,
     wfs_plan_packed_nvfp4},
    {"packed MXFP4", WFS_KIND_MXFP4, "compressed-tensors", "auto-round", wfs_is_packed_mxfp4,
     wfs_plan_mxfp4},
    {"gpt-oss's MXFP4", WFS_KIND_MXFP4, "mxfp4", "", wfs_is_gpt_oss, wfs_plan_gpt_oss},
    {"MLX", WFS_KIND_MLX, "mlx", "mxfp4", wfs_is_mlx, wfs_plan_mlx},
    {"FP8", WFS_KIND_FP8, "fp8", "fbgemm_fp8 compressed-tensors modelopt quark auto-round ComfyUI",
     wfs_is_scaled_fp8, wfs_plan_fp8},
    {"NVFP4", WFS_KIND_NVFP4, "modelopt", "quark", wfs_is_nvfp4, wfs_plan_nvfp4},
    {"MXFP4", WFS_KIND_MXFP4, "fp8", "mxfp4 modelopt quark", wfs_is_mxfp4, wfs_plan_mxfp4},
};

static const scheme *recognise(const wfs_plan *plan)
{
    for (size_t i = 0; i < WFS_COUNT(schemes); i++)
        if (schemes[i].recognises(plan))
            return &schemes[i];
    return NULL;
}

static int check_claims(const wfs_plan *plan, const wfs_claims *claims, const scheme *s)
{
    wfs_slice method = wfs_slice_of(claims->method);
    if (!wfs_slice_is(method, s->usual_method) && !wfs_is_among(method, s->other_methods))
        return wfs_plan_doubt(plan, "it looks like %s, but the quant_method in %s is %s", s->name,
                              claims->place, claims->method);
    if ((claims->kinds && !(claims->kinds & s->kind)) || claims->doubted_kinds & s->kind)
        return wfs_plan_doubt(plan, "it looks like %s, but %s gives another type or format",
                              s->name, claims->place);
    return 0;
}

/* A section that names no method has that of the others. */
static const char *method_of(const wfs_config *config, size_t which, const scheme *s)
{
    const char *method = wfs_section_method(&config->sections[which]);
    if (!method && config->sections[which].is_mlx && s && s->kind == WFS_KIND_MLX)
        return s->usual_method;
    for (size_t i = 0; !method && i < config->count; i++)
        method = wfs_section_method(&config->sections[i]);
    return method || !s ? method : s->usual_method;
}

/* MLX leaves in place what the model that it converted said of itself, and does not read that. */
static bool is_superseded(const wfs_config *config, size_t which, const scheme *s)
{
    for (size_t i = 0; s && s->kind == WFS_KIND_MLX && i < config->count; i++)
        if (config->sections[i].is_mlx)
            return i != which;
    return false;
}

/* S is NULL for a layer that no row recognises, of which the settings may tell more. */
static int gather_claims(wfs_plan *plan, const scheme *s)
{
    const wfs_config *config = &plan->home->config;
    for (size_t i = 0; i < config->count; i++) {
        const char *method = method_of(config, i, s);
        wfs_claims *claims = &plan->home->claims[i];
        if (!method || is_superseded(config, i, s))
            continue;
        if (!claims->method || wfs_method_find(claims->method) != wfs_method_find(method))
            WFS_TRY(wfs_section_understand(&config->sections[i], method, claims, plan->error));
        plan->claims[plan->claim_count++] = *claims;
    }
    for (size_t i = 0; i < plan->comfy_count; i++)
        WFS_TRY(wfs_section_understand(&plan->comfy[i], "ComfyUI",
                                       &plan->claims[plan->claim_count++], plan->error));
    return 0;
}

static int plan_separate_scales(wfs_plan *plan)
{
    WFS_TRY(wfs_plan_read_config(plan));
    WFS_TRY(wfs_plan_read_comfy(plan));
    const scheme *s = recognise(plan);
    WFS_TRY(gather_claims(plan, s));
    if (!s && wfs_is_scale_dtype(plan->values->stored.dtype))
        return wfs_plan_doubt(plan,
                              "it is %s with scales beside it, which may or may not have "
                              "been applied to it",
                              plan->values->stored.info.dtype);
    if (!s)
        return wfs_plan_doubt(plan,
                              "it is quantised as %s, in a scheme that weightfs does not "
                              "know, or its scales are missing",
                              plan->values->stored.info.dtype);
    for (size_t i = 0; i < plan->claim_count; i++)
        WFS_TRY(check_claims(plan, &plan->claims[i], s));
    if (!plan->values->stored.info.size)
        return wfs_plan_doubt(plan, "it is quantised, but empty");
    return s->make_plan(plan);
}

static int make(wfs_plan *plan)
{
    const wfs_item *values = plan->values;
    if (wfs_item_is_cast(values) && !wfs_is_scale_dtype(values->origin.tensor->dtype))
        return wfs_plan_doubt(plan, "an earlier step has cast it from %s; dequantize first",
                              values->origin.tensor->info.dtype);
    if (!plan->home->has_plain_metadata)
        WFS_TRY(wfs_config_check_metadata(plan->home->names.manifest, plan->error));
    plan->home->has_plain_metadata = true;
    /* A GGUF describes itself: a configuration beside it is that of the model it was made from. */
    if (wfs_is_ggml(plan))
        WFS_TRY(wfs_plan_ggml(plan));
    else
        WFS_TRY(plan_separate_scales(plan));
    return wfs_plan_check_neighbours(plan);
}

int wfs_plan_make(wfs_plan *plan)
{
    return wfs_plan_checked(plan, make(plan));
}
