#include "format/rewrite.h"

#include <string.h>

#include "core/size.h"
#include "format/reader.h"

#define LENGTH_FIELD 8
#define METADATA_KEY "__metadata__"

static bool is_pickle(const wfs_model *model)
{
    return model->format == wfs_torch_reader.format;
}

bool wfs_rewrite_is_needed(const wfs_model *model)
{
    if (model->format != wfs_safetensors_reader.format)
        return false;
    for (size_t i = 0; i < model->item_count; i++)
        if (model->items[i].source_offset % wfs_dtype_alignment(model->items[i].dtype))
            return true;
    return model->irregular;
}

static wfs_slice written_name(const wfs_model *model, const wfs_item *item)
{
    size_t prefix = item->in_subtree ? strlen(model->subtree) + 1 : 0;
    prefix = wfs_min(prefix, item->tensor.name_length);
    return (wfs_slice){item->tensor.name + prefix, item->tensor.name_length - prefix};
}

static bool is_written(const wfs_model *model, const wfs_item *item)
{
    return !is_pickle(model) ||
           (wfs_dtype_in_safetensors(item->dtype) && (item->in_subtree || !model->subtree) &&
            !wfs_slice_is(written_name(model, item), METADATA_KEY));
}

bool wfs_has_twin(const wfs_model *model)
{
    for (size_t i = 0; is_pickle(model) && !model->training_state && i < model->item_count; i++)
        if (is_written(model, &model->items[i]))
            return true;
    return false;
}

bool wfs_twin_is_whole(const wfs_model *model)
{
    for (size_t i = 0; i < model->item_count; i++)
        if (!is_written(model, &model->items[i]))
            return false;
    return !model->subtree;
}

/* The largest power of two, up to a page, that the tensor's size is a multiple of. */
static uint64_t granule(const wfs_item *item)
{
    uint64_t size = item->tensor.size | WFS_REWRITE_ALIGNMENT;
    return size & -size;
}

/* Coarsest first: each tensor then starts at a multiple of its own granule, and so of its element
 * size. Equals keep the source's order, so that reading stays sequential. */
static int compare_items(const void *left, const void *right)
{
    const wfs_item *a = *(const wfs_item *const *)left;
    const wfs_item *b = *(const wfs_item *const *)right;
    int order = wfs_compare(granule(b), granule(a));
    return order ? order : (a > b) - (a < b);
}

/* The reference reader takes only strings, and transformers wants to be told the format. */
static void add_metadata(wfs_text *out, const wfs_model *model)
{
    if (is_pickle(model)) {
        wfs_text_puts(out, "\"" METADATA_KEY "\":{\"format\":\"pt\"}");
        return;
    }
    for (size_t i = 0; i < model->metadata_count; i++) {
        const wfs_metadatum *datum = &model->metadata[i];
        wfs_text_puts(out, i ? "," : "\"" METADATA_KEY "\":{");
        wfs_text_json(out, datum->key, datum->key_length);
        wfs_text_puts(out, ":");
        if (datum->json[0] == '"')
            wfs_text_puts(out, datum->json);
        else
            wfs_text_json_string(out, datum->json);
    }
    wfs_text_add(out, "}", model->metadata_count > 0);
}

static void add_entry(wfs_text *out, const wfs_model *model, const wfs_item *item, uint64_t offset)
{
    wfs_slice name = written_name(model, item);
    wfs_text_add(out, ",", out->length > LENGTH_FIELD + 1);
    wfs_text_json(out, name.bytes, name.length);
    wfs_text_puts(out, ":{\"dtype\":");
    wfs_text_json_string(out, item->tensor.dtype);
    wfs_text_puts(out, ",\"shape\":");
    wfs_text_shape(out, item->tensor.shape, item->tensor.rank);
    wfs_text_puts(out, ",\"data_offsets\":");
    wfs_text_shape(out, (uint64_t[]){offset, offset + item->tensor.size}, 2);
    wfs_text_puts(out, "}");
}

static int set_header(const wfs_model *model, const wfs_item **items, size_t count,
                      wfs_layout *layout, wfs_error *error)
{
    WFS_AUTO(wfs_text) header = {0};
    wfs_text_extend(&header, LENGTH_FIELD);
    wfs_text_puts(&header, "{");
    add_metadata(&header, model);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; offset += items[i++]->tensor.size)
        add_entry(&header, model, items[i], offset);
    wfs_text_puts(&header, "}");
    size_t length = wfs_round_up(header.length, WFS_REWRITE_ALIGNMENT);
    wfs_text_printf(&header, "%*s", (int)(length - header.length), "");
    char *bytes = wfs_text_take(&header);
    if (!bytes)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < LENGTH_FIELD; i++)
        bytes[i] = (char)((uint64_t)(length - LENGTH_FIELD) >> (8 * i));
    wfs_layout_set_header(layout, bytes, length);
    return 0;
}

/* Items lie shard by shard. */
static size_t first_of_shard(const wfs_model *model, size_t shard)
{
    size_t low = 0;
    for (size_t high = model->item_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (model->items[middle].source < shard)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int wfs_rewrite_layout(const wfs_model *model, size_t shard, wfs_layout *layout, wfs_error *error)
{
    size_t first = first_of_shard(model, shard);
    size_t room = first_of_shard(model, shard + 1) - first;
    WFS_AUTOFREE const wfs_item **items = calloc(room ? room : 1, sizeof(*items));
    if (!items)
        return wfs_fail_memory(error);
    size_t count = 0;
    for (size_t i = first; i < first + room; i++)
        if (is_written(model, &model->items[i]))
            items[count++] = &model->items[i];
    qsort(items, count, sizeof(*items), compare_items);
    WFS_TRY(set_header(model, items, count, layout, error));
    for (size_t i = 0; i < count; i++)
        WFS_TRY(wfs_model_place(model, items[i], 0, items[i]->tensor.size, layout, layout->length,
                                error));
    return 0;
}

void wfs_rewrite_index(wfs_text *out, const wfs_model *model, const char *const *names)
{
    uint64_t total = 0;
    const char *separator = "\n    ";
    wfs_text_puts(out, "{\n  \"weight_map\": {");
    for (size_t i = 0; i < model->item_count; i++) {
        const wfs_item *item = &model->items[i];
        if (!is_written(model, item))
            continue;
        wfs_slice name = written_name(model, item);
        wfs_text_puts(out, separator);
        wfs_text_json(out, name.bytes, name.length);
        wfs_text_puts(out, ": ");
        wfs_text_json_string(out, names[item->source]);
        separator = ",\n    ";
        total += item->tensor.size;
    }
    wfs_text_printf(out, "\n  },\n  \"metadata\": {\"total_size\": %ju}\n}\n", (uintmax_t)total);
}
