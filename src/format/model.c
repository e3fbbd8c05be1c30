#include "format/model.h"

#include "core/size.h"

wfs_model *wfs_model_new(uint64_t version)
{
    wfs_model *model = malloc(sizeof(*model));
    if (model)
        *model = (wfs_model){.refs = 1, .version = version};
    return model;
}

wfs_model *wfs_model_ref(wfs_model *model)
{
    wfs_refs_take(&model->refs);
    return model;
}

void wfs_model_unref(wfs_model *model)
{
    if (!model || !wfs_refs_drop(&model->refs))
        return;
    for (size_t i = 0; i < model->source_count; i++)
        wfs_source_unref(model->sources[i]);
    wfs_source_unref(model->index);
    free(model->items);
    free(model->sources);
    free(model->metadata);
    free(model->warnings);
    free(model->omissions);
    wfs_table_clear(&model->by_name);
    wfs_table_clear(&model->by_file);
    wfs_pool_clear(&model->pool);
    free(model);
}

int wfs_model_check_paths(const wfs_model *model, wfs_error *error)
{
    for (size_t i = 0; i < model->source_count; i++)
        WFS_TRY(wfs_source_check_path(model->sources[i], error));
    return model->index ? wfs_source_check_path(model->index, error) : 0;
}

int wfs_model_place(const wfs_model *model, const wfs_item *item, uint64_t offset, uint64_t length,
                    wfs_layout *layout, uint64_t at, wfs_error *error)
{
    uint64_t from = item->decoder ? offset : item->source_offset + offset;
    return wfs_layout_add(layout, at, model->sources[item->source], item->decoder, from, length,
                          error);
}

uint64_t wfs_item_widened_size(const wfs_item *item)
{
    const wfs_dtype_info *info = wfs_dtype_describe(item->dtype);
    return item->tensor.size / info->block_bytes * info->block_elements * sizeof(float);
}

int wfs_model_place_widened(const wfs_model *model, const wfs_item *item, wfs_layout *layout,
                            wfs_error *error)
{
    wfs_extent plain = {item->source_offset, item->tensor.size};
    wfs_decoder decoder = item->decoder ? *item->decoder : wfs_decoder_new(plain, item->dtype);
    decoder.widen = true;
    return wfs_layout_add(layout, layout->length, model->sources[item->source], &decoder, 0,
                          wfs_item_widened_size(item), error);
}

int wfs_model_check_piece(const wfs_model *model, uint64_t tensor, uint64_t offset, uint64_t length,
                          wfs_error *error)
{
    if (tensor != WFS_LAYOUT && tensor >= model->item_count)
        return wfs_fail(error, EINVAL, "there is no tensor %ju: the checkpoint has %zu",
                        (uintmax_t)tensor, model->item_count);
    const wfs_tensor *named = tensor == WFS_LAYOUT ? NULL : &model->items[tensor].tensor;
    uint64_t size = named ? named->size : model->layout_size;
    if (!wfs_within(offset, length, size))
        return wfs_fail(error, EINVAL, "%ju bytes at %ju pass the end of %s, which has %ju",
                        (uintmax_t)length, (uintmax_t)offset, named ? named->name : "the layout",
                        (uintmax_t)size);
    return 0;
}

static size_t first_ending_after(const wfs_model *model, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = model->item_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const wfs_tensor *tensor = &model->items[middle].tensor;
        if (tensor->layout_offset + tensor->size <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int wfs_model_add_piece(const wfs_model *model, uint64_t tensor, uint64_t offset, uint64_t length,
                        wfs_layout *layout, wfs_error *error)
{
    WFS_TRY(wfs_model_check_piece(model, tensor, offset, length, error));
    uint64_t base = layout->length;
    if (!wfs_within(base, length, INT64_MAX))
        return wfs_fail(error, EINVAL, "the pieces' total length overflows");
    if (tensor != WFS_LAYOUT)
        return wfs_model_place(model, &model->items[tensor], offset, length, layout, base, error);

    uint64_t end = offset + length;
    for (size_t i = first_ending_after(model, offset); i < model->item_count; i++) {
        const wfs_item *item = &model->items[i];
        uint64_t first = item->tensor.layout_offset;
        uint64_t start = wfs_max(first, offset);
        if (start >= end)
            break;
        if (item->tensor.size)
            WFS_TRY(wfs_model_place(model, item, start - first,
                                    wfs_min(first + item->tensor.size, end) - start, layout,
                                    base + (start - offset), error));
    }
    layout->length = base + length;
    return 0;
}
