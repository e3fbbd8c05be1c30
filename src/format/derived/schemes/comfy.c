/* ComfyUI's schemes. They have the names and the shapes of others, but the first of a pair is in
 * the high bits, and the scales lie in the tiles that cuBLAS reads. */
#include "format/derived/among.h"
#include "format/derived/schemes/schemes.h"

#define MAX_MARKER 4096
/* A tile has the scales of four bands of 32 rows, with the bands interleaved. */
#define TILE_ROWS 128
#define TILE_COLUMNS 4
#define BAND_ROWS 32

static int add_section(wfs_plan *plan, json_t *settings, const char *place)
{
    plan->comfy[plan->comfy_count++] = (wfs_section){json_incref(settings), place};
    if (json_is_string(json_object_get(settings, "format")))
        return 0;
    return wfs_plan_doubt(plan, "%s names no format for it", place);
}

static int read_marker(wfs_plan *plan)
{
    const wfs_layer *layer = &plan->layer;
    if (!wfs_layer_find(layer, "comfy_quant"))
        layer = &plan->stored;
    const wfs_manifest_tensor *marker = wfs_layer_find(layer, "comfy_quant");
    if (!marker)
        return 0;
    char text[MAX_MARKER];
    WFS_AUTOPTR(json_t) settings = NULL;
    const wfs_tensor *info = &marker->info;
    if (marker->dtype != WFS_DTYPE_U8 || !info->size || info->size > sizeof(text))
        return wfs_plan_doubt(plan, "%s is not a short text", info->name);
    WFS_TRY(wfs_layer_read(layer, marker, 0, text, info->size, plan->error));
    WFS_TRY(wfs_config_parse((wfs_slice){text, info->size}, info->name, &settings, plan->error));
    wfs_plan_absorb(plan, wfs_plan_part(plan, "comfy_quant"));
    plan->spared = "comfy_quant";
    return add_section(plan, settings, info->name);
}

/* The metadata may leave out a prefix that the tensors have, such as model.diffusion_model. */
static int read_metadata(wfs_plan *plan)
{
    static const char place[] = "_quantization_metadata";
    const json_t *all = plan->home->config.comfy;
    const json_t *version = json_object_get(all, "format_version");
    const json_t *layers = json_object_get(all, "layers");
    wfs_slice stem = plan->stored.stem;
    if (!all)
        return 0;
    if (!layers || json_object_size(all) != 1U + (version != NULL) ||
        (version && !wfs_is_among(wfs_slice_of(json_string_value(version) ?: ""), "1.0")))
        return wfs_plan_doubt(plan, "%s is not just the layers of format_version 1.0", place);
    WFS_AUTOFREE char *name = strndup(stem.bytes, stem.length - wfs_slice_ends(stem, "."));
    if (!name)
        return wfs_fail_memory(plan->error);
    for (const char *rest = name; rest; rest = strchr(rest, '.')) {
        rest += *rest == '.';
        json_t *settings = json_object_get(layers, rest);
        if (settings)
            return add_section(plan, settings, place);
    }
    if (plan->comfy_count)
        return 0;
    const wfs_item *scales = wfs_plan_part(plan, "weight_scale");
    if (scales && !wfs_is_scale_dtype(scales->stored.dtype))
        return wfs_plan_doubt(plan, "%s does not list it, so its layout is in doubt", place);
    return 0;
}

int wfs_plan_read_comfy(wfs_plan *plan)
{
    WFS_TRY(read_marker(plan));
    return read_metadata(plan);
}

static bool has_format(const wfs_plan *plan, const char *format)
{
    return plan->comfy_count && wfs_is_among(wfs_slice_of(json_string_value(
                                                 json_object_get(plan->comfy->settings, "format"))),
                                             format);
}

bool wfs_is_comfy_nvfp4(const wfs_plan *plan)
{
    return has_format(plan, "nvfp4");
}

bool wfs_is_comfy_mxfp8(const wfs_plan *plan)
{
    return has_format(plan, "mxfp8");
}

/* ComfyUI pads a matrix to whole blocks, and takes its true shape from the model's code. */
static int check_shape(const wfs_plan *plan, uint64_t block)
{
    const wfs_manifest_tensor *bias = wfs_layer_find(&plan->stored, "bias");
    if (bias && wfs_count_of(bias) != plan->shape[0])
        return wfs_plan_doubt(plan, "it has been padded, as %s shows", bias->info.name);
    for (const wfs_section *s = plan->comfy; s < plan->comfy + plan->comfy_count; s++) {
        const json_t *shape = json_object_get(s->settings, "orig_shape");
        const json_t *group = json_object_get(s->settings, "group_size");
        for (size_t i = 0; shape && i < 2; i++)
            if (json_number_value(json_array_get(shape, i)) != (double)plan->shape[i])
                return wfs_plan_doubt(plan, "it lacks the orig_shape that %s gives", s->place);
        if (group && json_number_value(group) != (double)block)
            return wfs_plan_doubt(plan, "it lacks the group_size that %s gives", s->place);
    }
    return 0;
}

static int add_tiles(wfs_plan *plan, uint64_t block, wfs_dtype dtype)
{
    wfs_item *scales = wfs_plan_part(plan, "weight_scale");
    if (!scales)
        return wfs_plan_doubt(plan, "its weight_scale is missing");
    const wfs_tensor *info = &scales->stored.info;
    uint64_t groups = plan->shape[1] / block;
    uint64_t down = wfs_divide_up(plan->shape[0], TILE_ROWS);
    uint64_t across = wfs_divide_up(groups, TILE_COLUMNS);
    if (plan->shape[1] % block || info->rank != 2 || info->shape[0] != down * TILE_ROWS ||
        info->shape[1] != across * TILE_COLUMNS ||
        (scales->stored.dtype != dtype && scales->stored.dtype != WFS_DTYPE_U8))
        return wfs_plan_misfit(plan, scales);
    WFS_TRY(check_shape(plan, block));
    plan->scaling.rows = 1;
    plan->scaling.columns = plan->shape[1];
    plan->scaling.block_columns = block;
    plan->scaling.spare_scales = (uint16_t)(info->shape[1] - groups);
    const uint64_t bands = TILE_ROWS / BAND_ROWS;
    const uint64_t tile = (uint64_t)TILE_ROWS * TILE_COLUMNS;
    const uint64_t counts[] = {down, bands, BAND_ROWS, across, TILE_COLUMNS};
    const uint64_t steps[] = {across * tile, TILE_COLUMNS, bands * TILE_COLUMNS, tile, 1};
    return wfs_plan_add_strided(plan, scales, dtype, counts, steps, WFS_COUNT(counts));
}

static int check_values(const wfs_plan *plan, wfs_dtype dtype)
{
    if (plan->rank == 2 && plan->values->stored.dtype == dtype)
        return 0;
    return wfs_plan_doubt(plan, "it is not the matrix of %s that %s makes it",
                          wfs_dtype_describe(dtype)->name, plan->comfy->place);
}

int wfs_plan_comfy_nvfp4(wfs_plan *plan)
{
    wfs_item *factor = wfs_plan_part(plan, "weight_scale_2");
    WFS_TRY(check_values(plan, WFS_DTYPE_U8));
    if (!factor)
        return wfs_plan_doubt(plan, "its weight_scale_2 is missing");
    if (wfs_count_of(&factor->stored) != 1 || !wfs_is_scale_dtype(factor->stored.dtype))
        return wfs_plan_misfit(plan, factor);
    plan->shape[1] *= 2;
    plan->scaling.packing = WFS_PACKED_FP4_HIGH_FIRST;
    plan->scaling.bits = 4;
    plan->scaling.adjustment = WFS_ADJUST_MULTIPLY;
    WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_UNKNOWN));
    WFS_TRY(add_tiles(plan, WFS_NV_BLOCK, WFS_DTYPE_F8_E4M3));
    return wfs_plan_add(plan, factor, factor->stored.dtype);
}

int wfs_plan_comfy_mxfp8(wfs_plan *plan)
{
    WFS_TRY(check_values(plan, WFS_DTYPE_F8_E4M3));
    WFS_TRY(wfs_plan_add(plan, plan->values, WFS_DTYPE_F8_E4M3));
    return add_tiles(plan, WFS_MX_BLOCK, WFS_DTYPE_F8_E8M0);
}
