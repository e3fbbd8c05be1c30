#include "format/describe.h"

#include <inttypes.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"

static void add_tensor(wfs_text *out, const wfs_manifest *manifest, size_t index)
{
    const wfs_manifest_tensor *stored = &manifest->tensors[index];
    wfs_text_puts(out, index ? ",\n    {\"index\": " : "\n    {\"index\": ");
    wfs_text_number(out, index);
    wfs_text_puts(out, ", \"name\": ");
    wfs_text_json(out, stored->info.name, stored->info.name_length);
    wfs_text_puts(out, ", \"file\": ");
    wfs_text_json_string(out, stored->file);
    wfs_text_puts(out, ", \"dtype\": ");
    wfs_text_json_string(out, stored->info.dtype);
    wfs_text_puts(out, ", \"shape\": ");
    wfs_text_shape(out, stored->info.shape, stored->info.rank);
    wfs_text_puts(out, ", \"size\": ");
    wfs_text_number(out, stored->info.size);
    wfs_text_puts(out, ", \"source\": ");
    wfs_text_json_string(out, wfs_source_path(manifest->sources[stored->source]));
    wfs_text_puts(out, ", \"source_offset\": ");
    if (stored->decoder)
        wfs_text_puts(out, "null");
    else
        wfs_text_number(out, stored->source_offset);
    wfs_text_puts(out, ", \"layout_offset\": ");
    wfs_text_number(out, stored->info.layout_offset);
    if (stored->part_of)
        wfs_text_printf(out, ", \"part_of\": \"%s\"", wfs_whole_name(stored->part_of));
    wfs_text_puts(out, "}");
}

static void add_files(wfs_text *out, const wfs_fileset *fileset)
{
    for (size_t i = 0; i < fileset->file_count; i++) {
        WFS_AUTOFREE char *path = wfs_dirent_path(fileset->directory, &fileset->files[i]);
        out->failed |= !path;
        wfs_text_puts(out, i ? ", " : "");
        wfs_text_json_string(out, path);
    }
}

void wfs_describe_json(wfs_text *out, const wfs_fileset *fileset, const wfs_manifest *manifest,
                       const char *problem)
{
    static const wfs_manifest nothing;
    manifest = manifest ? manifest : &nothing;
    wfs_text_puts(out, "{\n  \"format\": ");
    wfs_text_json_string(out, manifest->format);
    wfs_text_printf(out, ",\n  \"version\": \"%016" PRIx64 "\",\n  \"files\": [", fileset->version);
    add_files(out, fileset);
    wfs_text_puts(out, "],\n  \"metadata\": {");
    for (size_t i = 0; i < manifest->metadata_count; i++) {
        wfs_text_puts(out, i ? ", " : "");
        wfs_text_json(out, manifest->metadata[i].key, manifest->metadata[i].key_length);
        wfs_text_puts(out, ": ");
        wfs_text_puts(out, manifest->metadata[i].json);
    }
    wfs_text_puts(out, "},\n  \"warnings\": [");
    for (size_t i = 0; i < manifest->warning_count; i++) {
        wfs_text_puts(out, i ? ", " : "");
        wfs_text_json_string(out, manifest->warnings[i]);
    }
    wfs_text_puts(out, "],\n  \"error\": ");
    wfs_text_json_string(out, problem);
    wfs_text_puts(out, ",\n  \"tensors\": [");
    for (size_t i = 0; i < manifest->tensor_count; i++)
        add_tensor(out, manifest, i);
    wfs_text_puts(out, manifest->tensor_count ? "\n  ]\n}\n" : "]\n}\n");
}

static size_t record_content(const struct wfs_ioc_tensor *record)
{
    return sizeof(*record) + record->rank * sizeof(uint64_t) + record->name_length +
           record->file_length + record->dtype_length + 3;
}

void wfs_describe_records(wfs_text *out, const wfs_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        const wfs_tensor *tensor = &stored->info;
        struct wfs_ioc_tensor record = {.name_length = (uint32_t)tensor->name_length,
                                        .file_length = (uint16_t)strlen(stored->file),
                                        .dtype_length = (uint16_t)strlen(tensor->dtype),
                                        .rank = (uint32_t)tensor->rank,
                                        .size = tensor->size,
                                        .layout_offset = tensor->layout_offset};
        record.record_size = (uint32_t)wfs_round_up(record_content(&record), 8);
        char *at = wfs_text_extend(out, record.record_size);
        if (!at)
            return;
        at = mempcpy(at, &record, sizeof(record));
        at = mempcpy(at, tensor->shape, tensor->rank * sizeof(uint64_t));
        at = mempcpy(at, tensor->name, record.name_length + 1);
        at = mempcpy(at, stored->file, record.file_length + 1);
        memcpy(at, tensor->dtype, record.dtype_length + 1);
    }
}

static bool add_record(wfs_manifest *manifest, const struct wfs_ioc_tensor *record)
{
    const uint64_t *shape = (const uint64_t *)(record + 1);
    const char *name = (const char *)(shape + record->rank);
    const char *file = name + record->name_length + 1;
    const char *dtype = file + record->file_length + 1;
    wfs_manifest_tensor stored = {.info = {name, record->name_length, dtype, shape, record->rank,
                                           record->size, record->layout_offset},
                                  .file = file,
                                  .dtype = (uint16_t)wfs_dtype_find(dtype, record->dtype_length)};
    return WFS_APPEND(manifest->tensors, manifest->tensor_count, stored);
}

wfs_manifest *wfs_manifest_from_records(const char *records, size_t length, uint64_t version,
                                        uint64_t layout_size, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = wfs_manifest_new(version);
    const char *copy = manifest ? wfs_pool_copy(&manifest->pool, records, length) : NULL;
    if (!copy)
        return wfs_fail_memory_null(error);
    manifest->layout_size = layout_size;
    for (size_t at = 0; at < length;) {
        const struct wfs_ioc_tensor *record = (const void *)(copy + at);
        if (length - at < sizeof(*record) || record->record_size > length - at ||
            record->record_size % 8 || record_content(record) > record->record_size ||
            !wfs_within(record->layout_offset, record->size, layout_size))
            return wfs_fail_null(error, EPROTO, "the mount's list of tensors is damaged");
        if (!add_record(manifest, record))
            return wfs_fail_memory_null(error);
        at += record->record_size;
    }
    if (!wfs_table_reserve(&manifest->by_name, manifest->tensor_count))
        return wfs_fail_memory_null(error);
    for (uint32_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_tensor *tensor = &manifest->tensors[i].info;
        wfs_table_add(&manifest->by_name, tensor->name, tensor->name_length, i);
    }
    return WFS_STEAL(manifest);
}
