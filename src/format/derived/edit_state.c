#include "format/derived/edit_state.h"

void wfs_edit_state_clear(wfs_edit_state *edit)
{
    free(edit->items);
    wfs_table_clear(&edit->by_name);
}

bool wfs_have_one_shape(const wfs_tensor *a, const wfs_tensor *b, size_t first)
{
    bool is_same = a->rank == b->rank;
    for (size_t i = first; is_same && i < a->rank; i++)
        is_same = a->shape[i] == b->shape[i];
    return is_same;
}

int wfs_fail_at_tensor(wfs_slice name, wfs_error *error)
{
    if (error->code != EIO)
        return wfs_fail_with(error, error);
    return wfs_fail(error, EIO, "tensor %.*s: %s", WFS_SLICE_ARGS(name), error->message);
}

wfs_item *wfs_edit_find(const wfs_edit_state *edit, wfs_slice name)
{
    uint32_t found = wfs_table_get(&edit->by_name, name.bytes, name.length);
    return found == WFS_ABSENT ? NULL : &edit->items[found];
}

int wfs_edit_take_sources(wfs_edit_state *edit, const wfs_manifest *other, uint32_t *first,
                          wfs_error *error)
{
    wfs_manifest *manifest = edit->manifest;
    *first = (uint32_t)manifest->source_count;
    if (!wfs_grow(&manifest->inputs, manifest->input_count, sizeof(wfs_manifest *)))
        return wfs_fail_memory(error);
    manifest->inputs[manifest->input_count++] = wfs_manifest_ref((wfs_manifest *)other);
    for (size_t i = 0; i < other->source_count; i++)
        if (!WFS_APPEND(manifest->sources, manifest->source_count,
                        wfs_source_ref(other->sources[i])))
            return wfs_fail_memory(error);
    return 0;
}

/* Gives DATA a decoder of its own, which DECODER then points to. */
static bool copy_decoder(wfs_pool *pool, wfs_data *data, wfs_decoder **decoder)
{
    wfs_decoder plain =
        wfs_decoder_new((wfs_extent){data->source_offset, data->size}, WFS_DTYPE_UNKNOWN);
    const wfs_decoder *old = data->decoder ? data->decoder : &plain;
    data->decoder = *decoder = wfs_pool_copy(pool, old, wfs_decoder_size(old));
    return data->decoder != NULL;
}

bool wfs_data_move_sources(wfs_pool *pool, wfs_data *data, uint32_t first)
{
    wfs_decoder *copy;
    data->source += first;
    if (!first || !wfs_is_composite(data->decoder))
        return true;
    if (!copy_decoder(pool, data, &copy))
        return false;
    for (size_t i = 0; i < copy->operation.operand_count; i++)
        if (!wfs_data_move_sources(pool, &((wfs_composite *)copy)->parts[i], first))
            return false;
    return true;
}

static void set_data(wfs_manifest_tensor *stored, const wfs_data *data)
{
    stored->decoder = data->decoder;
    stored->source_offset = data->source_offset;
    stored->source = data->source;
    stored->info.size = data->size;
}

int wfs_edit_put(wfs_edit_state *edit, const wfs_manifest *input, size_t index, uint32_t first,
                 wfs_error *error)
{
    const wfs_manifest_tensor *stored = &input->tensors[index];
    wfs_origin origin = input->origins ? input->origins[index] : (wfs_origin){input, stored};
    wfs_item item = {*stored, origin};
    wfs_data data = wfs_data_of(stored);
    if (!wfs_data_move_sources(&edit->manifest->pool, &data, first))
        return wfs_fail_memory(error);
    set_data(&item.stored, &data);
    item.stored.file = NULL;
    item.stored.naming = WFS_NAME_GIVEN;
    item.stored.in_subtree = false;
    return wfs_edit_put_item(edit, item, error);
}

int wfs_edit_put_item(wfs_edit_state *edit, wfs_item item, wfs_error *error)
{
    item.step = edit->step;
    edit->namings++;
    wfs_item *old = wfs_edit_find(edit, wfs_item_name(&item));
    if (old) {
        *old = item;
        return 0;
    }
    if (edit->count == WFS_MAX_TENSORS)
        return wfs_fail(error, EIO, "more tensors than the limit of %d", WFS_MAX_TENSORS);
    if (!wfs_table_set(&edit->by_name, item.stored.info.name, item.stored.info.name_length,
                       (uint32_t)edit->count) ||
        !WFS_APPEND(edit->items, edit->count, item))
        return wfs_fail_memory(error);
    return 0;
}

void wfs_edit_drop(wfs_edit_state *edit, wfs_item *item)
{
    if (!item->is_gone)
        wfs_table_remove(&edit->by_name, item->stored.info.name, item->stored.info.name_length);
    item->is_gone = true;
}

int wfs_edit_restore(wfs_edit_state *edit, wfs_item *item, wfs_slice name, wfs_error *error)
{
    wfs_tensor *info = &item->stored.info;
    if (wfs_edit_find(edit, name))
        return wfs_fail(error, EIO, "two tensors would be called %.*s; one of them is %s now",
                        WFS_SLICE_ARGS(name), info->name);
    if (name.length > WFS_MAX_NAME)
        return wfs_fail(error, EIO, "tensor %s would have a name longer than the limit of %d",
                        info->name, WFS_MAX_NAME);
    const char *kept = wfs_pool_copy(&edit->manifest->pool, name.bytes, name.length);
    if (!kept || !wfs_table_set(&edit->by_name, kept, name.length, (uint32_t)(item - edit->items)))
        return wfs_fail_memory(error);
    info->name = kept;
    info->name_length = name.length;
    item->is_gone = false;
    edit->namings++;
    return 0;
}

int wfs_edit_finish(wfs_edit_state *edit, wfs_error *error)
{
    wfs_manifest *manifest = edit->manifest;
    if (!(manifest->origins = calloc(edit->count + 1, sizeof(wfs_origin))))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < edit->count; i++) {
        if (edit->items[i].is_gone)
            continue;
        manifest->origins[manifest->tensor_count] = edit->items[i].origin;
        if (!WFS_APPEND(manifest->tensors, manifest->tensor_count, edit->items[i].stored))
            return wfs_fail_memory(error);
    }
    return 0;
}

int wfs_edit_widen(wfs_edit_state *edit, wfs_data *data, wfs_dtype dtype, wfs_error *error)
{
    const wfs_dtype_info *info = wfs_dtype_describe(dtype);
    wfs_decoder *decoder;
    if (dtype == WFS_DTYPE_F32)
        return 0;
    const wfs_decoder *old = data->decoder;
    /* Such stages count in the elements that the file has. */
    if (old && old->unit != info->block_bytes &&
        (wfs_decoder_is_strided(old) || wfs_decoder_has_stages(old)))
        return wfs_fail(error, EIO, "its bytes are not stored in order");
    if (!copy_decoder(&edit->manifest->pool, data, &decoder))
        return wfs_fail_memory(error);
    wfs_decoder_make_widen(decoder, dtype);
    if (__builtin_mul_overflow(data->size / info->block_bytes, info->block_elements * sizeof(float),
                               &data->size))
        return wfs_fail(error, EIO, "its size overflows");
    return 0;
}

/* The limits that a service holds a decoder to. COUNT gains the operands. */
static int check_nesting(const wfs_decoder *decoder, size_t depth, bool is_reread, size_t *count,
                         wfs_error *error)
{
    if (!wfs_is_composite(decoder))
        return 0;
    if (depth == WFS_MAX_OPERATIONS)
        return wfs_fail(error, EIO, "more conversions, one after another, than the limit of %d",
                        WFS_MAX_OPERATIONS);
    if (decoder->kind == WFS_OP_ASSEMBLE)
        return 0;
    *count += decoder->operation.operand_count;
    if (*count > WFS_MAX_OPERANDS)
        return wfs_fail(error, EIO, "it is made from more tensors than the limit of %d",
                        WFS_MAX_OPERANDS);
    for (size_t i = 0; i < decoder->operation.operand_count; i++) {
        bool rereads = !wfs_operand_is_in_step(decoder, i);
        if (rereads && is_reread)
            return wfs_fail(
                error, EIO,
                "its scales or factors are dequantised or merged themselves; export them first");
        WFS_TRY(check_nesting(((const wfs_composite *)decoder)->parts[i].decoder, depth + 1,
                              is_reread || rereads, count, error));
    }
    return 0;
}

int wfs_edit_operate(wfs_edit_state *edit, wfs_manifest_tensor *stored, const wfs_decoder *decoder,
                     const wfs_data *operands, size_t count, wfs_error *error)
{
    wfs_composite *composite =
        wfs_pool_new(&edit->manifest->pool, sizeof(*composite) + count * sizeof(*operands));
    if (!composite)
        return wfs_fail_memory(error);
    composite->decoder = *decoder;
    composite->decoder.operation.operand_count = count;
    memcpy(composite->parts, operands, count * sizeof(*operands));
    WFS_TRY(check_nesting(&composite->decoder, 0, false, &(size_t){0}, error));
    set_data(stored, &(wfs_data){&composite->decoder, operands->source_offset, operands->source,
                                 decoder->operation.size});
    stored->dtype = decoder->dtype;
    stored->info.dtype = wfs_dtype_describe(decoder->dtype)->name;
    return 0;
}

static bool computes_floats(const wfs_manifest_tensor *stored)
{
    const wfs_decoder *decoder = stored->decoder;
    return stored->dtype == WFS_DTYPE_F32 && decoder && wfs_decoder_narrows(decoder) &&
           !wfs_decoder_widens(decoder);
}

/* DECODER is an operation that so far gives float32 or float64. */
static int operate_as(wfs_edit_state *edit, wfs_manifest_tensor *stored, wfs_decoder decoder,
                      const wfs_data *operands, size_t count, wfs_dtype dtype, wfs_error *error)
{
    if (!wfs_decoder_set_result(&decoder, dtype))
        return wfs_fail(error, EIO, "its size overflows");
    return wfs_edit_operate(edit, stored, &decoder, operands, count, error);
}

int wfs_edit_operand(wfs_edit_state *edit, const wfs_manifest_tensor *stored, wfs_dtype dtype,
                     wfs_data *operand, wfs_error *error)
{
    wfs_manifest_tensor copy = *stored;
    WFS_TRY(wfs_edit_cast(edit, &copy, dtype, error));
    *operand = wfs_data_of(&copy);
    return 0;
}

int wfs_edit_cast(wfs_edit_state *edit, wfs_manifest_tensor *stored, wfs_dtype dtype,
                  wfs_error *error)
{
    if (stored->dtype == dtype)
        return 0;
    if (computes_floats(stored) && dtype != WFS_DTYPE_F64) {
        const wfs_composite *scaled = (const wfs_composite *)stored->decoder;
        return operate_as(edit, stored, scaled->decoder, scaled->parts,
                          scaled->decoder.operation.operand_count, dtype, error);
    }
    wfs_data data = wfs_data_of(stored);
    wfs_dtype from = stored->dtype == WFS_DTYPE_F64 ? WFS_DTYPE_F64 : WFS_DTYPE_F32;
    if (from == WFS_DTYPE_F32 && data.size)
        WFS_TRY(wfs_edit_widen(edit, &data, stored->dtype, error));
    if (data.size && dtype != from) {
        wfs_decoder decoder = wfs_decoder_of_operation(WFS_OP_CAST, from, data.size);
        decoder.operation.cast.from = (uint16_t)from;
        return operate_as(edit, stored, decoder, &data, 1, dtype, error);
    }
    set_data(stored, &data);
    stored->dtype = (uint16_t)dtype;
    stored->info.dtype = wfs_dtype_describe(dtype)->name;
    return 0;
}
