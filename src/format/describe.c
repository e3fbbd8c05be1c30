#include "format/describe.h"

#include <string.h>

#include "base/json.h"
#include "base/path.h"
#include "base/size.h"

static void add_tensor(wfs_json *json, const wfs_manifest *manifest, size_t index)
{
    const wfs_manifest_tensor *stored = &manifest->tensors[index];
    wfs_json_object(json, NULL);
    wfs_json_number(json, "index", index);
    wfs_json_bytes(json, "name", stored->info.name, stored->info.name_length);
    wfs_json_string(json, "file", stored->file);
    wfs_json_string(json, "dtype", stored->info.dtype);
    wfs_json_numbers(json, "shape", stored->info.shape, stored->info.rank);
    wfs_json_number(json, "size", stored->info.size);
    wfs_json_string(json, "source", wfs_source_path(manifest->sources[stored->source]));
    wfs_json_number_or_null(json, "source_offset", stored->source_offset, !stored->decoder);
    wfs_json_number(json, "layout_offset", stored->info.layout_offset);
    if (stored->part_of)
        wfs_json_string(json, "part_of", wfs_whole_name(stored->part_of));
    wfs_json_end(json);
}

static void add_files(wfs_json *json, const wfs_fileset *fileset)
{
    wfs_json_array(json, "files");
    for (size_t i = 0; i < fileset->file_count; i++) {
        WFS_AUTOFREE char *path = wfs_dirent_path(fileset->directory, &fileset->files[i]);
        json->out->failed |= !path;
        wfs_json_string(json, NULL, path);
    }
    wfs_json_end(json);
}

static void add_metadata(wfs_json *json, const wfs_manifest *manifest)
{
    wfs_json_object(json, "metadata");
    for (size_t i = 0; i < manifest->metadata_count; i++) {
        const wfs_metadatum *datum = &manifest->metadata[i];
        wfs_json_key(json, datum->key, datum->key_length);
        wfs_text_puts(wfs_json_value(json, NULL), datum->json);
    }
    wfs_json_end(json);
}

void wfs_describe_json(wfs_text *out, const wfs_fileset *fileset, const wfs_manifest *manifest,
                       const char *problem)
{
    static const wfs_manifest nothing;
    if (!manifest)
        manifest = &nothing;
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_use_lines(&json);
    wfs_json_string(&json, "format", manifest->format);
    wfs_json_hex(&json, "version", fileset->version);
    add_files(&json, fileset);
    add_metadata(&json, manifest);
    wfs_json_array(&json, "warnings");
    for (size_t i = 0; i < manifest->warning_count; i++)
        wfs_json_string(&json, NULL, manifest->warnings[i]);
    wfs_json_end(&json);
    wfs_json_string(&json, "error", problem);
    wfs_json_array(&json, "tensors");
    wfs_json_use_lines(&json);
    for (size_t i = 0; i < manifest->tensor_count; i++)
        add_tensor(&json, manifest, i);
    wfs_json_end(&json);
    wfs_json_finish(&json);
}

wfs_slice wfs_described_metadata(const char *json)
{
    const char *before = strstr(json, "\n  \"metadata\":");
    return before ? (wfs_slice){before + 1, strcspn(before + 1, "\n")} : wfs_slice_of("");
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
