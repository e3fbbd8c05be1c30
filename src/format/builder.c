#include "format/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/size.h"
#include "format/names.h"

#define MOST_WARNINGS 100

void wfs_builder_clear(wfs_builder *builder)
{
    wfs_model_unref(builder->model);
    wfs_table_clear(&builder->metadata_keys);
}

int wfs_builder_truncated(const wfs_builder *builder, uint64_t expected, wfs_error *error)
{
    return wfs_builder_fail(builder, error,
                            "truncated: %ju bytes expected, but it has %ju; wait if it is still "
                            "being written, or else download it again",
                            (uintmax_t)expected, (uintmax_t)wfs_source_size(builder->source));
}

void wfs_model_warn(wfs_model *model, const char *format, ...)
{
    if (model->warning_count > MOST_WARNINGS)
        return;
    char *raw;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&raw, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;
    wfs_error warning;
    wfs_error_set(&warning, 0, "%s",
                  model->warning_count < MOST_WARNINGS ? raw : "further warnings are left out");
    free(raw);
    for (size_t i = 0; i < model->warning_count; i++)
        if (strcmp(model->warnings[i], warning.message) == 0)
            return;
    char *copy = wfs_pool_string(&model->pool, warning.message);
    if (copy)
        (void)WFS_APPEND(model->warnings, model->warning_count, copy);
}

static int check_limits(const wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error)
{
    if (builder->model->item_count == WFS_MAX_TENSORS)
        return wfs_builder_fail(builder, error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    if (spec->name.length > WFS_MAX_NAME)
        return wfs_builder_fail(builder, error, "tensor %.*s: a name longer than the limit of %d",
                                WFS_SLICE_ARGS(spec->name), WFS_MAX_NAME);
    if (spec->rank > WFS_MAX_RANK)
        return wfs_builder_fail(builder, error, "tensor %.*s: more dimensions than the limit of %d",
                                WFS_SLICE_ARGS(spec->name), WFS_MAX_RANK);
    uint64_t elements;
    if (!wfs_shape_elements(spec->shape, spec->rank, &elements) ||
        !wfs_within(spec->decoder ? 0 : spec->source_offset, spec->size, INT64_MAX))
        return wfs_builder_fail(builder, error, "tensor %.*s: its size overflows",
                                WFS_SLICE_ARGS(spec->name));
    if (!spec->decoder && spec->source_offset + spec->size > wfs_source_size(builder->source))
        return wfs_builder_truncated(builder, spec->source_offset + spec->size, error);
    return 0;
}

static const char *name_unknown_dtype(wfs_builder *builder, wfs_slice given)
{
    WFS_AUTO(wfs_text) name = {0};
    wfs_name_escape(&name, given.bytes, given.length);
    wfs_name_fit(&name, WFS_MAX_DTYPE_NAME, &(wfs_table){0});
    if (name.failed)
        return NULL;
    wfs_builder_warn(builder, "the dtype %s is unknown; its tensors are served as raw bytes",
                     name.data);
    return wfs_pool_string(&builder->model->pool, name.data);
}

int wfs_builder_tensor(wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error)
{
    WFS_TRY(check_limits(builder, spec, error));
    wfs_model *model = builder->model;
    wfs_pool *pool = &model->pool;
    wfs_item item = {
        .tensor = {.name = wfs_pool_copy(pool, spec->name.bytes, spec->name.length),
                   .name_length = spec->name.length,
                   .dtype = spec->dtype ? wfs_dtype_describe(spec->dtype)->name
                                        : name_unknown_dtype(builder, spec->dtype_name),
                   .shape = wfs_pool_copy(pool, spec->shape, spec->rank * sizeof(uint64_t)),
                   .rank = spec->rank,
                   .size = spec->size},
        .decoder = spec->decoder ? wfs_pool_copy(pool, spec->decoder, sizeof(wfs_decoder)) : NULL,
        .source_offset = spec->source_offset,
        .source = (uint32_t)builder->shard,
        .dtype = (uint16_t)spec->dtype,
        .made_up_name = spec->made_up_name,
    };
    if (!item.tensor.name || !item.tensor.dtype || !item.tensor.shape ||
        (spec->decoder && !item.decoder) || !WFS_APPEND(model->items, model->item_count, item))
        return wfs_fail_memory(error);
    return 0;
}

int wfs_builder_metadata(wfs_builder *builder, wfs_slice key, const char *json, wfs_error *error)
{
    wfs_model *model = builder->model;
    if (wfs_table_get(&builder->metadata_keys, key.bytes, key.length) != WFS_ABSENT)
        return 0;
    if (model->metadata_count == WFS_MAX_METADATA)
        return wfs_builder_fail(builder, error, "more metadata keys than the limit of %d",
                                WFS_MAX_METADATA);
    wfs_metadatum datum = {wfs_pool_copy(&model->pool, key.bytes, key.length), key.length,
                           wfs_pool_string(&model->pool, json)};
    if (!datum.key || !datum.json ||
        !wfs_table_set(&builder->metadata_keys, datum.key, key.length, 0) ||
        !WFS_APPEND(model->metadata, model->metadata_count, datum))
        return wfs_fail_memory(error);
    return 0;
}

/* Names that have to be cut wait for the second round, so that they give way to real ones. */
static bool assign_file_name(wfs_model *model, uint32_t index, bool may_cut, wfs_text *name)
{
    wfs_item *item = &model->items[index];
    if (item->file)
        return true;
    wfs_text_reset(name);
    wfs_name_escape(name, item->tensor.name, item->tensor.name_length);
    if (may_cut)
        wfs_name_fit(name, WFS_TENSOR_NAME_MAX, &model->by_file);
    if (name->failed || name->length > WFS_TENSOR_NAME_MAX)
        return !name->failed;
    bool same = name->length == item->tensor.name_length && !may_cut;
    item->file = same ? item->tensor.name : wfs_pool_string(&model->pool, name->data);
    return item->file && wfs_table_set(&model->by_file, item->file, name->length, index);
}

int wfs_model_finish(wfs_model *model, const char *label, wfs_error *error)
{
    WFS_AUTO(wfs_text) name = {0};
    for (int round = 0; round < 2; round++)
        for (uint32_t i = 0; i < model->item_count; i++)
            if (!assign_file_name(model, i, round == 1, &name))
                return wfs_fail_memory(error);

    wfs_arena arena = wfs_arena_measure();
    for (size_t i = 0; i < model->item_count; i++) {
        wfs_tensor *tensor = &model->items[i].tensor;
        tensor->layout_offset = wfs_arena_array(&arena, tensor->size, 1, WFS_LAYOUT_ALIGNMENT);
        if (arena.failed)
            return wfs_fail(error, EIO, "%s: the total size overflows at tensor %s", label,
                            tensor->name);
    }
    model->layout_size = arena.used;
    return 0;
}
