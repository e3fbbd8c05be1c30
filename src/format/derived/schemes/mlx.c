/* MLX's schemes, which pack each row into words of 32 bits. */
#include "format/derived/schemes/schemes.h"

#include <strings.h>

bool wfs_is_mlx(const wfs_plan *plan)
{
    return plan->values->stored.dtype == WFS_DTYPE_U32 &&
           wfs_slice_ends(wfs_item_name(plan->values), "weight");
}

/* Sets SETTINGS to those for this layer, which is known by its name in the file; or to NULL. */
static int find_settings(const wfs_plan *plan, const json_t **settings)
{
    const wfs_config *config = &plan->home->config;
    const json_t *all = NULL;
    for (size_t i = 0; i < config->count; i++)
        if (!all || config->sections[i].is_mlx)
            all = config->sections[i].settings;
    wfs_slice stem = plan->stored.stem;
    WFS_AUTOFREE char *name = strndup(stem.bytes, stem.length - wfs_slice_ends(stem, "."));
    if (!name)
        return wfs_fail_memory(plan->error);
    const json_t *own = json_object_get(all, name);
    *settings = json_is_object(own) ? own : all;
    return 0;
}

static bool allows(const json_t *settings, const char *key, uint64_t number)
{
    const json_t *value = json_object_get(settings, key);
    return !value || json_is_null(value) || json_number_value(value) == (double)number;
}

static bool agrees(const json_t *settings, const char *mode, uint64_t bits, uint64_t group)
{
    const char *configured = json_string_value(json_object_get(settings, "mode"));
    return (!configured || strcasecmp(configured, mode) == 0) && allows(settings, "bits", bits) &&
           allows(settings, "group_size", group);
}

/* The shapes give only the PRODUCT of the bits and the group's size. */
static int find_bits(const wfs_plan *plan, const json_t *settings, uint64_t product, uint64_t *bits)
{
    static const uint8_t all_bits[] = {2, 3, 4, 5, 6, 8};
    size_t found = 0;
    for (size_t i = 0; i < WFS_COUNT(all_bits); i++) {
        uint64_t group = product % all_bits[i] ? 0 : product / all_bits[i];
        bool is_usual = group == 32 || group == 64 || group == 128;
        if (group && (is_usual || json_object_get(settings, "group_size")) &&
            agrees(settings, "affine", all_bits[i], group)) {
            *bits = all_bits[i];
            found++;
        }
    }
    if (found == 1)
        return 0;
    return wfs_plan_doubt(plan, "its mode, its bits and its group_size are in doubt, and no "
                                "config.json beside its file settles them");
}

static int plan_floats(wfs_plan *plan, const json_t *settings, wfs_item *scales, uint64_t product)
{
    static const struct {
        const char *mode;
        uint64_t bits;
        uint64_t group;
        wfs_dtype values;
        wfs_dtype scales;
    } modes[] = {
        {"nvfp4", 4, WFS_NV_BLOCK, WFS_DTYPE_F4, WFS_DTYPE_F8_E4M3},
        {"mxfp4", 4, WFS_MX_BLOCK, WFS_DTYPE_F4, WFS_DTYPE_F8_E8M0},
        {"mxfp8", 8, WFS_MX_BLOCK, WFS_DTYPE_F8_E4M3, WFS_DTYPE_F8_E8M0},
    };
    size_t i = 0;
    while (i < WFS_COUNT(modes) && modes[i].bits * modes[i].group != product)
        i++;
    if (i == WFS_COUNT(modes))
        return wfs_plan_misfit(plan, scales);
    if (!agrees(settings, modes[i].mode, modes[i].bits, modes[i].group))
        return wfs_plan_doubt(plan,
                              "it looks like %s, but is configured with another mode, bits "
                              "or group_size",
                              modes[i].mode);
    uint64_t *columns = &plan->shape[plan->rank - 1];
    *columns = *columns * 32 / modes[i].bits;
    plan->scaling = (wfs_scaling){1, *columns, 1, modes[i].group, .rounding = WFS_DTYPE_F32};
    WFS_TRY(wfs_plan_add(plan, plan->values, modes[i].values));
    return wfs_plan_add(plan, scales, modes[i].scales);
}

int wfs_plan_mlx(wfs_plan *plan)
{
    wfs_item *scales = wfs_plan_part(plan, "scales");
    wfs_item *biases = wfs_plan_part(plan, "biases");
    const wfs_tensor *info = scales ? &scales->stored.info : NULL;
    size_t last = plan->rank - 1;
    if (!info || !plan->rank || info->rank != plan->rank ||
        memcmp(info->shape, plan->shape, last * sizeof(uint64_t)) != 0 || !info->shape[last] ||
        plan->shape[last] * 32 % info->shape[last])
        return wfs_plan_doubt(plan, "its scales are missing, or their shape does not fit it");
    uint64_t product = plan->shape[last] * 32 / info->shape[last];
    wfs_dtype dtype = scales->stored.dtype;
    const json_t *settings = NULL;
    WFS_TRY(find_settings(plan, &settings));
    if (dtype == WFS_DTYPE_U8 && !biases)
        return plan_floats(plan, settings, scales, product);
    if (!biases || !wfs_is_scale_dtype(dtype) || biases->stored.dtype != dtype ||
        biases->stored.info.rank != info->rank ||
        memcmp(biases->stored.info.shape, info->shape, info->rank * sizeof(uint64_t)) != 0)
        return wfs_plan_doubt(plan, "its biases are missing, or are not like its scales");
    uint64_t bits = 1;
    WFS_TRY(find_bits(plan, settings, product, &bits));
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
