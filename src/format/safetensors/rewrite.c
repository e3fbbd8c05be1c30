#include "format/safetensors/rewrite.h"

#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "format/reader.h"
#include "format/safetensors/header.h"
#include "format/writer.h"

#define METADATA_KEY "__metadata__"

static bool is_pickle(const wfs_manifest *manifest)
{
    return manifest->format == wfs_torch_reader.format ||
           manifest->format == wfs_distributed_reader.format;
}

bool wfs_rewrite_is_needed(const wfs_manifest *manifest)
{
    if (manifest->format != wfs_safetensors_reader.format)
        return false;
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (manifest->tensors[i].source_offset % wfs_dtype_alignment(manifest->tensors[i].dtype))
            return true;
    return manifest->irregular;
}

static wfs_slice written_name(const wfs_manifest *manifest, const wfs_manifest_tensor *stored)
{
    size_t prefix = stored->in_subtree ? strlen(manifest->subtree) + 1 : 0;
    prefix = wfs_min(prefix, stored->info.name_length);
    return (wfs_slice){stored->info.name + prefix, stored->info.name_length - prefix};
}

static bool is_written(const wfs_manifest *manifest, const wfs_manifest_tensor *stored)
{
    return !is_pickle(manifest) ||
           (wfs_dtype_in_safetensors(stored->dtype) && (stored->in_subtree || !manifest->subtree) &&
            !wfs_slice_is(written_name(manifest, stored), METADATA_KEY));
}

/* A loader that prefers the conversion must not get a tensor's parts in its place, or nothing. */
bool wfs_is_convertible(const wfs_manifest *manifest)
{
    if (!is_pickle(manifest) || manifest->training_state || manifest->has_lost_tensors)
        return false;
    bool any = false;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if (is_written(manifest, stored) && stored->part_of && stored->part_of != WFS_WHOLE_MASKED)
            return false;
        any |= is_written(manifest, stored);
    }
    return any;
}

bool wfs_converts_whole(const wfs_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (!is_written(manifest, &manifest->tensors[i]))
            return false;
    return !manifest->subtree;
}

/* The largest power of two, up to a page, that the tensor's size is a multiple of. */
static uint64_t granule(const wfs_manifest_tensor *stored)
{
    uint64_t size = stored->info.size | WFS_REWRITE_ALIGNMENT;
    return size & -size;
}

/* Coarsest first: each tensor then starts at a multiple of its own granule, and so of its element
 * size. Equals keep the source's order, so that reading stays sequential. */
static int compare_tensors(const void *left, const void *right)
{
    const wfs_manifest_tensor *a = *(const wfs_manifest_tensor *const *)left;
    const wfs_manifest_tensor *b = *(const wfs_manifest_tensor *const *)right;
    int order = wfs_compare(granule(b), granule(a));
    return order ? order : (a > b) - (a < b);
}

static bool has_format(const wfs_manifest *manifest)
{
    for (size_t i = 0; i < manifest->metadata_count; i++)
        if (strcmp(manifest->metadata[i].key, "format") == 0)
            return true;
    return manifest->is_derived || manifest->format == wfs_safetensors_reader.format;
}

/* The reference reader takes only strings, and transformers wants to be told the format. */
static void add_metadata(wfs_json *json, const wfs_manifest *manifest, bool converts)
{
    size_t count = converts ? 0 : manifest->metadata_count;
    bool adds_format = converts || !has_format(manifest);
    if (!count && !adds_format)
        return;
    wfs_json_object(json, METADATA_KEY);
    if (adds_format)
        wfs_json_string(json, "format", "pt");
    for (size_t i = 0; i < count; i++) {
        const wfs_metadatum *datum = &manifest->metadata[i];
        wfs_json_key(json, datum->key, datum->key_length);
        if (datum->json[0] == '"')
            wfs_text_puts(wfs_json_value(json, NULL), datum->json);
        else
            wfs_json_string(json, NULL, datum->json);
    }
    wfs_json_end(json);
}

static wfs_slice name_in_file(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                              bool converts)
{
    return converts ? written_name(manifest, stored)
                    : (wfs_slice){stored->info.name, stored->info.name_length};
}

static void add_entry(wfs_json *json, wfs_slice name, const wfs_manifest_tensor *stored,
                      uint64_t offset)
{
    wfs_json_key(json, name.bytes, name.length);
    wfs_json_object(json, NULL);
    wfs_json_string(json, "dtype", stored->info.dtype);
    wfs_json_numbers(json, "shape", stored->info.shape, stored->info.rank);
    wfs_json_numbers(json, "data_offsets", (uint64_t[]){offset, offset + stored->info.size}, 2);
    wfs_json_end(json);
}

static int set_header(const wfs_manifest *manifest, const wfs_manifest_tensor **tensors,
                      size_t count, bool converts, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTO(wfs_text) header = {0};
    wfs_text_extend(&header, WFS_SAFETENSORS_LENGTH_FIELD);
    wfs_json json = {&header, .is_compact = true};
    wfs_json_object(&json, NULL);
    add_metadata(&json, manifest, converts);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; offset += tensors[i++]->info.size)
        add_entry(&json, name_in_file(manifest, tensors[i], converts), tensors[i], offset);
    wfs_json_end(&json);
    size_t length = wfs_round_up(header.length, WFS_REWRITE_ALIGNMENT);
    wfs_text_printf(&header, "%*s", (int)(length - header.length), "");
    char *bytes = wfs_text_take(&header);
    if (!bytes)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < WFS_SAFETENSORS_LENGTH_FIELD; i++)
        bytes[i] = (char)((uint64_t)(length - WFS_SAFETENSORS_LENGTH_FIELD) >> (8 * i));
    wfs_layout_set_header(layout, bytes, length);
    return 0;
}

/* Tensors lie shard by shard, and those in companions belong to the last. */
static size_t first_of_shard(const wfs_manifest *manifest, size_t shard)
{
    if (shard == manifest->shard_count)
        return manifest->tensor_count;
    return WFS_BISECT(i, manifest->tensor_count, manifest->tensors[i].source >= shard);
}

/* One that CONVERTS a pickle has only what a loader expects of it. */
static int write_span(const wfs_manifest *manifest, wfs_span span, bool converts,
                      wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOFREE const wfs_manifest_tensor **tensors = calloc(span.count + 1, sizeof(*tensors));
    if (!tensors)
        return wfs_fail_memory(error);
    size_t count = 0;
    for (size_t i = span.first; i < span.first + span.count; i++)
        if (!converts || is_written(manifest, &manifest->tensors[i]))
            tensors[count++] = &manifest->tensors[i];
    qsort(tensors, count, sizeof(*tensors), compare_tensors);
    WFS_TRY(set_header(manifest, tensors, count, converts, layout, error));
    for (size_t i = 0; i < count; i++) {
        if (span.offsets)
            span.offsets[tensors[i] - manifest->tensors] = layout->length;
        WFS_TRY(wfs_manifest_place(manifest, tensors[i], 0, tensors[i]->info.size, layout,
                                   layout->length, error));
    }
    return 0;
}

int wfs_rewrite_layout(const wfs_manifest *manifest, size_t shard, wfs_layout *layout,
                       wfs_error *error)
{
    size_t first = first_of_shard(manifest, shard);
    wfs_span span = {first, first_of_shard(manifest, shard + 1) - first};
    return write_span(manifest, span, is_pickle(manifest), layout, error);
}

/* Without SPANS it is of a conversion, whose files are the manifest's shards. */
static void write_index(wfs_text *out, const wfs_manifest *manifest, const wfs_span *spans,
                        const char *const *names)
{
    bool converts = !spans;
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_use_lines(&json);
    wfs_json_object(&json, "weight_map");
    wfs_json_use_lines(&json);
    uint64_t total = 0;
    for (size_t i = 0, file = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if (converts && !is_written(manifest, stored))
            continue;
        if (converts)
            file = stored->source;
        else if (i == spans[file].first + spans[file].count)
            file++;
        wfs_slice name = name_in_file(manifest, stored, converts);
        wfs_json_key(&json, name.bytes, name.length);
        wfs_json_string(&json, NULL, names[file]);
        total += stored->info.size;
    }
    wfs_json_end(&json);
    wfs_json_object(&json, "metadata");
    wfs_json_number(&json, "total_size", total);
    wfs_json_end(&json);
    wfs_json_finish(&json);
}

void wfs_rewrite_index(wfs_text *out, const wfs_manifest *manifest, const char *const *names)
{
    write_index(out, manifest, NULL, names);
}

static bool has_dtype(const wfs_manifest_tensor *stored)
{
    return wfs_dtype_in_safetensors(stored->dtype);
}

static const char *refuses_name(wfs_slice name)
{
    for (size_t at = 0, n; at < name.length; at += n)
        if (!(n = wfs_utf8_length(name.bytes + at, name.length - at)))
            return "its name is not UTF-8, which safetensors needs; rename it";
    return wfs_slice_is(name, METADATA_KEY) ? "safetensors keeps that name for itself; rename it"
                                            : NULL;
}

static int write_layout(const wfs_manifest *manifest, wfs_span span, wfs_layout *layout,
                        wfs_error *error)
{
    WFS_TRY(write_span(manifest, span, false, layout, error));
    if (layout->header_length - WFS_SAFETENSORS_LENGTH_FIELD <= WFS_SAFETENSORS_MAX_HEADER)
        return 0;
    return wfs_fail(error, EIO,
                    "%s: as one safetensors file, its header would be over the limit of %d bytes",
                    wfs_source_path(manifest->sources[0]), WFS_SAFETENSORS_MAX_HEADER);
}

const wfs_writer wfs_safetensors_writer = {"safetensors", has_dtype,    refuses_name,
                                           NULL,          write_layout, write_index};
