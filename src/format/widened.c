/* A tensor's values as float32. */
#include "base/slice.h"
#include "format/manifest.h"

uint64_t wfs_widened_size(const wfs_manifest_tensor *stored)
{
    const wfs_dtype_info *info = wfs_dtype_describe(stored->dtype);
    return stored->info.size / info->block_bytes * info->block_elements * sizeof(float);
}

bool wfs_factor_fits(const wfs_manifest_tensor *values, const wfs_manifest_tensor *factor)
{
    uint64_t count = factor->info.size / sizeof(float);
    return factor->dtype == WFS_DTYPE_F32 && values->info.size &&
           (count == 1 || (values->info.rank == 3 && count == values->info.shape[0]));
}

wfs_scaling wfs_factor_scaling(const wfs_manifest_tensor *values, const wfs_manifest_tensor *factor)
{
    uint64_t count = factor->info.size / sizeof(float);
    uint64_t each = wfs_widened_size(values) / sizeof(float) / count;
    return (wfs_scaling){count, each, 1, each, .rounding = WFS_DTYPE_F32};
}

/* NVFP4's blocks hold only one of its two levels of scales. Leaves FACTOR NULL if there is none. */
static int find_factor(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                       const wfs_manifest_tensor **factor, wfs_error *error)
{
    static const char *const cuts[] = {"", ".weight"};
    wfs_slice own = {stored->info.name, stored->info.name_length};
    WFS_AUTO(wfs_text) name = {0};
    for (size_t i = 0; i < WFS_COUNT(cuts) && wfs_slice_ends(own, cuts[i]); i++) {
        wfs_text_reset(&name);
        wfs_text_add(&name, own.bytes, own.length - strlen(cuts[i]));
        wfs_text_puts(&name, ".scale");
        if (name.failed)
            return wfs_fail_memory(error);
        uint32_t found = wfs_table_get(&manifest->by_name, name.data, name.length);
        if (found == WFS_ABSENT)
            continue;
        if (*factor || !wfs_factor_fits(stored, &manifest->tensors[found]))
            return wfs_fail(error, EIO, "%s: tensor %s: its scale %s is not understood",
                            wfs_source_path(manifest->sources[stored->source]), own.bytes,
                            name.data);
        *factor = &manifest->tensors[found];
    }
    return 0;
}

/* An edit may have parted the two. */
static int find_edited_factor(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                              const wfs_manifest_tensor **factor, wfs_error *error)
{
    WFS_TRY(find_factor(manifest, stored, factor, error));
    if (*factor || !manifest->origins)
        return 0;
    const wfs_origin *origin = &manifest->origins[stored - manifest->tensors];
    const wfs_manifest_tensor *lost = NULL;
    WFS_TRY(find_factor(origin->manifest, origin->tensor, &lost, error));
    if (!lost)
        return 0;
    return wfs_fail(error, EIO, "%s: tensor %s: an edit has parted it from its scale %s",
                    wfs_source_path(manifest->sources[stored->source]), stored->info.name,
                    lost->info.name);
}

/* A copy of STORED's decoder that also widens, which the caller frees; or NULL. */
static wfs_decoder *widening(const wfs_manifest_tensor *stored)
{
    wfs_decoder plain =
        wfs_decoder_new((wfs_extent){stored->source_offset, stored->info.size}, stored->dtype);
    const wfs_decoder *old = stored->decoder ? stored->decoder : &plain;
    wfs_decoder *decoder = malloc(wfs_decoder_size(old));
    if (!decoder)
        return NULL;
    memcpy(decoder, old, wfs_decoder_size(old));
    wfs_decoder_make_widen(decoder, stored->dtype);
    return decoder;
}

int wfs_manifest_place_widened(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                               wfs_layout *layout, wfs_error *error)
{
    const wfs_manifest_tensor *factor = NULL;
    if (stored->dtype == WFS_DTYPE_NVFP4 && !manifest->widens_alone)
        WFS_TRY(find_edited_factor(manifest, stored, &factor, error));
    WFS_AUTOFREE wfs_decoder *decoder = widening(stored);
    WFS_AUTOFREE wfs_composite *scaled = calloc(1, sizeof(*scaled) + 2 * sizeof(wfs_data));
    if (!decoder || !scaled)
        return wfs_fail_memory(error);
    wfs_manifest_tensor floats = *stored;
    floats.decoder = decoder;
    floats.info.size = wfs_widened_size(stored);
    if (factor) {
        scaled->decoder = wfs_decoder_of_operation(WFS_OP_SCALE, WFS_DTYPE_F32, floats.info.size);
        scaled->decoder.operation.operand_count = 2;
        scaled->decoder.operation.scale = wfs_factor_scaling(stored, factor);
        scaled->parts[WFS_SCALE_VALUES] = wfs_data_of(&floats);
        scaled->parts[WFS_SCALE_SCALES] = wfs_data_of(factor);
        floats.decoder = &scaled->decoder;
    }
    int result =
        wfs_manifest_place(manifest, &floats, 0, floats.info.size, layout, layout->length, error);
    layout->last_origin = NULL; /* it is freed here, and the next tensor's may get its address */
    return result;
}
