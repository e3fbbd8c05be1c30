#include "format/derived/schemes/layer.h"

#include "format/derived/among.h"

#define WINDOW 4096

wfs_slice wfs_module_of(wfs_slice name)
{
    const char *dot = memrchr(name.bytes, '.', name.length);
    return (wfs_slice){name.bytes, dot ? (size_t)(dot + 1 - name.bytes) : 0};
}

wfs_slice wfs_leaf_of(wfs_slice name)
{
    size_t skipped = wfs_module_of(name).length;
    return (wfs_slice){name.bytes + skipped, name.length - skipped};
}

bool wfs_is_named_as_part(wfs_slice leaf)
{
    return wfs_is_among(leaf, "*scale *scales *scale_* *scales_* scaled_fp8 *zeros *zero_point "
                              "zero *g_idx *absmax *quant_map *codebook* *comfy_quant SCB");
}

uint64_t wfs_count_of(const wfs_manifest_tensor *tensor)
{
    uint64_t elements = 0;
    wfs_shape_elements(tensor->info.shape, tensor->info.rank, &elements);
    return elements;
}

void wfs_names_clear(wfs_names *names)
{
    free(names->sorted);
    wfs_table_clear(&names->scales);
    wfs_table_clear(&names->activations);
    wfs_text_clear(&names->scratch);
}

/* The result lasts until the next. */
static wfs_slice join(wfs_names *names, wfs_slice start, const char *middle, const char *end)
{
    wfs_text *text = &names->scratch;
    if (!text->failed)
        wfs_text_reset(text);
    wfs_text_add(text, start.bytes, start.length);
    wfs_text_puts(text, middle);
    wfs_text_puts(text, end);
    return text->failed ? start : (wfs_slice){text->data, text->length};
}

static const wfs_manifest_tensor *find(const wfs_names *names, wfs_slice name)
{
    if (names->scratch.failed)
        return NULL;
    if (names->edit) {
        const wfs_item *item = wfs_edit_find(names->edit, name);
        return item ? &item->stored : NULL;
    }
    uint32_t found = wfs_table_get(&names->manifest->by_name, name.bytes, name.length);
    return found == WFS_ABSENT ? NULL : &names->manifest->tensors[found];
}

static int compare_names(wfs_slice a, wfs_slice b)
{
    int order = memcmp(a.bytes, b.bytes, wfs_min(a.length, b.length));
    return order ? order : wfs_compare(a.length, b.length);
}

static int compare_named(const void *a, const void *b)
{
    return compare_names(((const wfs_named *)a)->name, ((const wfs_named *)b)->name);
}

static bool index_tensor(wfs_names *names, uint32_t place)
{
    const wfs_named *named = &names->sorted[place];
    wfs_slice module = wfs_module_of(named->name);
    wfs_slice leaf = wfs_leaf_of(named->name);
    if (!module.length || !wfs_is_named_as_part(leaf))
        return true;
    if (!wfs_table_set(&names->scales, module.bytes, module.length, place))
        return false;
    if (!wfs_slice_is(leaf, "scales") || find(names, join(names, module, "", "qweight")) ||
        find(names, join(names, module, "", "weight")))
        return true;
    wfs_slice parent = wfs_module_of((wfs_slice){module.bytes, module.length - 1});
    return wfs_table_set(&names->activations, parent.bytes, parent.length, place);
}

int wfs_names_index(wfs_names *names, wfs_error *error)
{
    if (names->sorted)
        return 0;
    const wfs_edit_state *edit = names->edit;
    size_t most = edit ? edit->count : names->manifest->tensor_count;
    if (!(names->sorted = calloc(most + 1, sizeof(wfs_named))))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < most; i++) {
        const wfs_manifest_tensor *tensor =
            edit ? &edit->items[i].stored : &names->manifest->tensors[i];
        if (!edit || !edit->items[i].is_gone)
            names->sorted[names->count++] = (wfs_named){wfs_name_of(tensor), tensor};
    }
    qsort(names->sorted, names->count, sizeof(wfs_named), compare_named);
    for (uint32_t i = 0; i < names->count; i++)
        if (!index_tensor(names, i))
            return wfs_fail_memory(error);
    return 0;
}

wfs_layer wfs_layer_of(wfs_names *names, const wfs_manifest_tensor *values)
{
    static const struct {
        const char *suffix; /* of the values' name, after the stem */
        const char *joint;
        bool is_bare;
    } endings[] = {
        {"qweight", "", false}, {"weight_packed", "", false}, {"weight", "", false},
        {"_packed", "_", true}, {"_blocks", "_", true},       {".blocks", ".", true},
    };
    wfs_slice name = wfs_name_of(values);
    for (size_t i = 0; i < WFS_COUNT(endings); i++)
        if (wfs_slice_ends(name, endings[i].suffix))
            return (wfs_layer){names,
                               values,
                               {name.bytes, name.length - strlen(endings[i].suffix)},
                               endings[i].joint,
                               endings[i].is_bare};
    return (wfs_layer){names, values, name, wfs_dtype_is_ggml(values->dtype) ? "." : "_", true};
}

const wfs_manifest_tensor *wfs_layer_find(const wfs_layer *layer, const char *word)
{
    if (layer->is_bare && wfs_slice_starts(wfs_slice_of(word), "weight_"))
        word += strlen("weight_");
    return find(layer->names, join(layer->names, layer->stem, layer->joint, word));
}

const wfs_manifest_tensor *wfs_layer_sibling(const wfs_layer *layer, const char *cut,
                                             const char *suffix)
{
    wfs_slice name = wfs_name_of(layer->values);
    if (!wfs_slice_ends(name, cut))
        return NULL;
    name.length -= strlen(cut);
    return find(layer->names, join(layer->names, name, "", suffix));
}

static bool starts(wfs_slice name, wfs_slice prefix)
{
    return name.length >= prefix.length && memcmp(name.bytes, prefix.bytes, prefix.length) == 0;
}

const wfs_named *wfs_layer_list(const wfs_layer *layer, const char *joint, size_t *count)
{
    wfs_names *names = layer->names;
    wfs_slice prefix = join(names, layer->stem, joint, "");
    size_t first = WFS_BISECT(i, names->count, compare_names(names->sorted[i].name, prefix) >= 0);
    const wfs_named *from = names->sorted + first;
    *count = WFS_BISECT(i, names->count - first, !starts(from[i].name, prefix));
    return from;
}

int wfs_layer_read(const wfs_layer *layer, const wfs_manifest_tensor *tensor, uint64_t offset,
                   void *to, size_t length, wfs_error *error)
{
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_manifest_place(layer->names->manifest, tensor, offset, length, &layout, 0, error));
    return wfs_read_ranges(&layout, 0, to, length, NULL, error);
}

int wfs_layer_holds_only(const wfs_layer *layer, const wfs_manifest_tensor *tensor, float number,
                         bool *holds, wfs_error *error)
{
    const wfs_manifest *manifest = layer->names->manifest;
    WFS_AUTO(wfs_layout) layout = {0};
    bool widens = wfs_dtype_widens(tensor->dtype);
    *holds = tensor->info.size && (widens || tensor->dtype == WFS_DTYPE_F32 || number == 0);
    if (!*holds)
        return 0;
    if (widens)
        WFS_TRY(wfs_manifest_place_widened(manifest, tensor, &layout, error));
    else
        WFS_TRY(wfs_manifest_place(manifest, tensor, 0, tensor->info.size, &layout, 0, error));
    uint32_t bits;
    memcpy(&bits, &number, sizeof(bits));
    for (uint64_t at = 0; *holds && at < layout.length; at += WINDOW * sizeof(float)) {
        uint32_t window[WINDOW] = {0};
        size_t length = wfs_min(layout.length - at, sizeof(window));
        WFS_TRY(wfs_read_ranges(&layout, at, window, length, NULL, error));
        for (size_t i = 0; i * sizeof(float) < length; i++)
            *holds &= window[i] == bits;
    }
    return 0;
}
