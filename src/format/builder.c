#include "format/builder.h"

#include <assert.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "format/names.h"
#include "format/numpy/npy.h"

void wfs_spec_set_torch_shape(wfs_tensor_spec *spec, uint64_t shape[WFS_MAX_RANK])
{
    spec->shape = shape;
    if (spec->dtype != WFS_DTYPE_F4)
        return;
    if (!spec->rank)
        shape[spec->rank++] = 1;
    shape[spec->rank - 1] *= 2;
}

void wfs_builder_clear(wfs_builder *builder)
{
    wfs_manifest_unref(builder->manifest);
    wfs_table_clear(&builder->metadata_keys);
    wfs_table_clear(&builder->companions);
    wfs_text_clear(&builder->left_out.reason);
    wfs_text_clear(&builder->left_out.names);
}

uint32_t wfs_builder_companion(const wfs_builder *builder, wfs_slice name)
{
    name = wfs_path_undotted(name);
    return wfs_table_get(&builder->companions, name.bytes, name.length);
}

int wfs_builder_truncated(const wfs_builder *builder, uint64_t expected, wfs_error *error)
{
    return wfs_builder_fail(builder, error,
                            "truncated: %ju bytes expected, but it has %ju; wait if it is still "
                            "being written, or else download it again",
                            (uintmax_t)expected, (uintmax_t)wfs_source_size(builder->source));
}

static int check_limits(const wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error)
{
    if (builder->manifest->tensor_count == WFS_MAX_TENSORS)
        return wfs_builder_fail(builder, error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    if (spec->name.length > WFS_MAX_NAME)
        return wfs_builder_fail_tensor(builder, spec->name, error,
                                       "a name longer than the limit of %d", WFS_MAX_NAME);
    if (spec->rank > WFS_MAX_RANK)
        return wfs_builder_fail_tensor(builder, spec->name, error,
                                       "more dimensions than the limit of %d", WFS_MAX_RANK);
    uint64_t elements;
    if (!wfs_shape_elements(spec->shape, spec->rank, &elements) ||
        !wfs_within(spec->decoder ? 0 : spec->source_offset, spec->size, INT64_MAX))
        return wfs_builder_fail_tensor(builder, spec->name, error, "its size overflows");
    if (!spec->decoder && spec->source_offset + spec->size > wfs_source_size(builder->source))
        return wfs_builder_truncated(builder, spec->source_offset + spec->size, error);
    return 0;
}

static const char *name_unknown_dtype(wfs_builder *builder, const wfs_tensor_spec *spec)
{
    const wfs_manifest *manifest = builder->manifest;
    const wfs_manifest_tensor *last =
        manifest->tensor_count ? &manifest->tensors[manifest->tensor_count - 1] : NULL;
    if (last && !last->dtype && !memchr(spec->dtype_name.bytes, '%', spec->dtype_name.length) &&
        wfs_slice_is(spec->dtype_name, last->info.dtype))
        return last->info.dtype;
    WFS_AUTO(wfs_text) name = {0};
    wfs_name_escape(&name, spec->dtype_name.bytes, spec->dtype_name.length);
    wfs_name_fit(&name, WFS_MAX_DTYPE_NAME, &(wfs_table){0});
    if (name.failed)
        return NULL;
    wfs_builder_warn(builder, "the dtype %s is unknown; its tensors are served as raw bytes%s",
                     name.data, spec->numpy_dtype ? "" : ", and are absent from npy/");
    return wfs_pool_string(&builder->manifest->pool, name.data);
}

static void warn_without_decoder(wfs_builder *builder, const wfs_tensor_spec *spec)
{
    if (!spec->dtype || wfs_npy_serves(spec->dtype) || builder->warned_dtypes[spec->dtype])
        return;
    builder->warned_dtypes[spec->dtype] = true;
    wfs_builder_warn(builder,
                     "%s has no decoder, so its tensors, such as %.*s, are absent from npy/",
                     wfs_dtype_describe(spec->dtype)->name, WFS_SLICE_ARGS(spec->name));
}

static void warn_of_part(wfs_builder *builder, const wfs_tensor_spec *spec)
{
    if (!spec->part_of || spec->part_of == WFS_WHOLE_SHARDED ||
        builder->warned_wholes >> spec->part_of & 1)
        return;
    builder->warned_wholes |= 1U << spec->part_of;
    wfs_builder_warn(builder, "%s tensors are served as the parts that are stored, such as %.*s",
                     wfs_whole_name(spec->part_of), WFS_SLICE_ARGS(spec->name));
}

int wfs_builder_tensor(wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error)
{
    WFS_TRY(check_limits(builder, spec, error));
    warn_without_decoder(builder, spec);
    warn_of_part(builder, spec);
    wfs_manifest *manifest = builder->manifest;
    wfs_pool *pool = &manifest->pool;
    wfs_manifest_tensor stored = {
        .info = {.name = wfs_pool_copy(pool, spec->name.bytes, spec->name.length),
                 .name_length = spec->name.length,
                 .dtype = spec->dtype ? wfs_dtype_describe(spec->dtype)->name
                                      : name_unknown_dtype(builder, spec),
                 .shape = wfs_pool_copy(pool, spec->shape, spec->rank * sizeof(uint64_t)),
                 .rank = spec->rank,
                 .size = spec->size},
        .decoder = spec->decoder,
        .source_offset = spec->source_offset,
        .source = (uint32_t)builder->shard,
        .dtype = (uint16_t)spec->dtype,
        .naming = spec->naming,
        .part_of = spec->part_of,
        .numpy_dtype = spec->numpy_dtype,
    };
    /* A composite is in the pool already. */
    if (spec->decoder && !wfs_is_composite(spec->decoder))
        stored.decoder = wfs_pool_copy(pool, spec->decoder, sizeof(wfs_decoder));
    if (!stored.info.name || !stored.info.dtype || !stored.info.shape ||
        (spec->decoder && !stored.decoder) ||
        !WFS_APPEND(manifest->tensors, manifest->tensor_count, stored))
        return wfs_fail_memory(error);
    return 0;
}

int wfs_builder_tensor_in(wfs_builder *builder, uint32_t source, const wfs_tensor_spec *spec,
                          wfs_error *error)
{
    wfs_source *being_read = builder->source;
    size_t shard = builder->shard;
    builder->source = builder->manifest->sources[source];
    builder->shard = source;
    int result = wfs_builder_tensor(builder, spec, error);
    builder->source = being_read;
    builder->shard = shard;
    return result;
}

int wfs_builder_decoded(wfs_builder *builder, wfs_tensor_spec spec, const wfs_decoder *decoder,
                        wfs_error *error)
{
    assert(decoder->kind == WFS_STORED);
    const wfs_extent *extent = &decoder->stored.extent;
    uint64_t inside = extent->coding.encoding ? extent->coding.offset : decoder->stored.start;
    if (extent->coding.encoding != WFS_ENCODING_INLINE)
        spec.source_offset = extent->file_offset + (extent->deflated_size ? 0 : inside);
    spec.decoder = spec.size && !wfs_decoder_is_plain(decoder) ? decoder : NULL;
    return wfs_builder_tensor(builder, &spec, error);
}

int wfs_builder_strides(wfs_builder *builder, const wfs_tensor_spec *spec, const uint64_t *strides,
                        wfs_decoder *decoder, wfs_error *error)
{
    if (!wfs_decoder_set_strides(decoder, spec->shape, strides, spec->rank))
        return wfs_builder_fail_tensor(builder, spec->name, error,
                                       "more dimensions out of order than the limit of %d",
                                       WFS_MAX_STRIDED_RANK);
    if (!wfs_decoder_is_strided(decoder))
        return 0;
    uint64_t span = decoder->unit;
    for (size_t i = 0; i < spec->rank; i++)
        span += (spec->shape[i] - 1) * strides[i] * decoder->unit;
    if (!wfs_within(builder->repeated, wfs_sub_sat(spec->size, span), WFS_MAX_REPEATED))
        return wfs_builder_fail_tensor(builder, spec->name, error,
                                       "zero or overlapping strides expand the checkpoint by "
                                       "more than the limit of %s",
                                       WFS_SIZE(WFS_MAX_REPEATED));
    builder->repeated += wfs_sub_sat(spec->size, span);
    if (!wfs_extent_is_plain(&decoder->stored.extent) && span > WFS_MAX_STRIDED_DEFLATED)
        return wfs_builder_fail(builder, error,
                                "tensor %.*s: it is both strided and deflated, and over the limit "
                                "of %s for that; store it without compression",
                                WFS_SLICE_ARGS(spec->name), WFS_SIZE(WFS_MAX_STRIDED_DEFLATED));
    return 0;
}

static int compare_tensors(const void *left, const void *right)
{
    const wfs_manifest_tensor *a = left;
    const wfs_manifest_tensor *b = right;
    if (a->source != b->source)
        return wfs_compare(a->source, b->source);
    if (a->source_offset != b->source_offset)
        return wfs_compare(a->source_offset, b->source_offset);
    if (a->info.size != b->info.size)
        return wfs_compare(a->info.size, b->info.size);
    return strcmp(a->info.name, b->info.name);
}

void wfs_builder_sort(wfs_builder *builder, size_t first)
{
    wfs_manifest *manifest = builder->manifest;
    size_t next = first + 1;
    while (next < manifest->tensor_count &&
           compare_tensors(&manifest->tensors[next - 1], &manifest->tensors[next]) <= 0)
        next++;
    if (next < manifest->tensor_count)
        qsort(manifest->tensors + first, manifest->tensor_count - first,
              sizeof(wfs_manifest_tensor), compare_tensors);
}

wfs_metadatum *wfs_builder_find_metadatum(const wfs_builder *builder, wfs_slice key)
{
    uint32_t found = wfs_table_get(&builder->metadata_keys, key.bytes, key.length);
    return found == WFS_ABSENT ? NULL : &builder->manifest->metadata[found];
}

int wfs_builder_metadatum(wfs_builder *builder, wfs_metadatum datum, wfs_error *error)
{
    wfs_manifest *manifest = builder->manifest;
    if (wfs_builder_find_metadatum(builder, (wfs_slice){datum.key, datum.key_length}))
        return 0;
    if (manifest->metadata_count == WFS_MAX_METADATA)
        return wfs_builder_fail(builder, error, "more metadata keys than the limit of %d",
                                WFS_MAX_METADATA);
    datum.key = wfs_pool_copy(&manifest->pool, datum.key, datum.key_length);
    datum.json = wfs_pool_string(&manifest->pool, datum.json);
    if (!datum.key || !datum.json ||
        !wfs_table_set(&builder->metadata_keys, datum.key, datum.key_length,
                       (uint32_t)manifest->metadata_count) ||
        !WFS_APPEND(manifest->metadata, manifest->metadata_count, datum))
        return wfs_fail_memory(error);
    return 0;
}

int wfs_builder_metadata(wfs_builder *builder, wfs_slice key, const char *json, wfs_error *error)
{
    return wfs_builder_metadatum(builder, (wfs_metadatum){key.bytes, key.length, json}, error);
}

void wfs_builder_remove_metadatum(wfs_builder *builder, wfs_metadatum *datum)
{
    wfs_table_remove(&builder->metadata_keys, datum->key, datum->key_length);
    datum->json = NULL;
}

void wfs_builder_close_metadata(wfs_builder *builder)
{
    wfs_manifest *manifest = builder->manifest;
    size_t count = manifest->metadata_count;
    manifest->metadata_count = 0;
    for (size_t i = 0; i < count; i++)
        if (manifest->metadata[i].json)
            manifest->metadata[manifest->metadata_count++] = manifest->metadata[i];
}

/* Leaves a name that is too long without a file name, unless MAY_CUT. */
static bool assign_file_name(wfs_manifest *manifest, uint32_t index, bool may_cut, wfs_text *name)
{
    wfs_manifest_tensor *stored = &manifest->tensors[index];
    wfs_text_reset(name);
    wfs_name_escape(name, stored->info.name, stored->info.name_length);
    if (may_cut)
        wfs_name_fit(name, WFS_TENSOR_NAME_MAX, &manifest->by_file);
    if (name->failed || name->length > WFS_TENSOR_NAME_MAX)
        return !name->failed;
    stored->file = wfs_pool_string(&manifest->pool, name->data);
    return stored->file && wfs_table_set(&manifest->by_file, stored->file, name->length, index);
}

/* Names that have to be cut come last, and give way to all others. */
static bool assign_file_names(wfs_manifest *manifest)
{
    WFS_AUTO(wfs_text) name = {0};
    bool must_cut = false;
    for (uint32_t i = 0; i < manifest->tensor_count; i++) {
        wfs_manifest_tensor *stored = &manifest->tensors[i];
        size_t length = stored->info.name_length;
        if (length <= WFS_TENSOR_NAME_MAX && wfs_name_is_plain(stored->info.name, length))
            stored->file = stored->info.name;
        else if (!assign_file_name(manifest, i, false, &name))
            return false;
        must_cut |= !stored->file;
    }
    for (uint32_t i = 0; must_cut && i < manifest->tensor_count; i++) {
        const char *file = manifest->tensors[i].file;
        if (file && !wfs_table_set(&manifest->by_file, file, strlen(file), i))
            return false;
    }
    for (uint32_t i = 0; must_cut && i < manifest->tensor_count; i++)
        if (!manifest->tensors[i].file && !assign_file_name(manifest, i, true, &name))
            return false;
    return true;
}

int wfs_manifest_finish(wfs_manifest *manifest, const char *label, wfs_error *error)
{
    if (!assign_file_names(manifest))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        wfs_tensor *tensor = &manifest->tensors[i].info;
        tensor->layout_offset = wfs_round_up(manifest->layout_size, WFS_LAYOUT_ALIGNMENT);
        /* Sizes become file sizes and JSON numbers, which are signed. */
        if (!wfs_within(tensor->layout_offset, tensor->size, INT64_MAX))
            return wfs_fail(error, EIO, "%s: the total size overflows at tensor %s", label,
                            tensor->name);
        manifest->layout_size = tensor->layout_offset + tensor->size;
    }
    return 0;
}
