/* Looks at the values of a loaded pickle. Any value may be asked any question. */
#include "format/pytorch/pickle_values.h"

/* More attributes than any object has whose members are asked for. */
#define MAX_MEMBERS 64

void wfs_pickle_clear(wfs_pickle *pickle)
{
    free(pickle->text);
    free(pickle->nodes);
    free(pickle->cells.at);
    *pickle = (wfs_pickle){0};
}

wfs_pickle_node *wfs_py_node(const wfs_pickle *pickle, wfs_value value)
{
    return wfs_py_is_small(value) ? NULL : &pickle->nodes[value >> 1];
}

wfs_kind wfs_py_kind(const wfs_pickle *pickle, wfs_value value)
{
    return wfs_py_is_small(value) ? WFS_PY_INT : pickle->nodes[value >> 1].kind;
}

bool wfs_py_integer(const wfs_pickle *pickle, wfs_value value, int64_t *integer)
{
    if (wfs_py_kind(pickle, value) != WFS_PY_INT)
        return false;
    *integer = wfs_py_is_small(value) ? value >> 1 : pickle->nodes[value >> 1].integer;
    return true;
}

bool wfs_py_is_true(const wfs_pickle *pickle, wfs_value value)
{
    return wfs_py_kind(pickle, value) == WFS_PY_BOOL && pickle->nodes[value >> 1].integer;
}

wfs_slice wfs_py_string(const wfs_pickle *pickle, wfs_value value)
{
    if (wfs_py_kind(pickle, value) != WFS_PY_STRING)
        return (wfs_slice){"", 0};
    const wfs_pickle_node *node = &pickle->nodes[value >> 1];
    return (wfs_slice){pickle->text + node->string.offset, node->string.length};
}

wfs_value wfs_py_part(const wfs_pickle *pickle, wfs_value value, wfs_kind kind, size_t part)
{
    if (wfs_py_kind(pickle, value) != kind)
        return 0;
    return pickle->cells.at[pickle->nodes[value >> 1].parts + part];
}

wfs_py_items wfs_py_iterate(const wfs_pickle *pickle, wfs_value container)
{
    wfs_kind kind = wfs_py_kind(pickle, container);
    bool has_items = kind == WFS_PY_SEQUENCE || kind == WFS_PY_DICT || kind == WFS_PY_OBJECT;
    return (wfs_py_items){pickle, has_items ? pickle->nodes[container >> 1].batches.first : 0};
}

bool wfs_py_next(wfs_py_items *items)
{
    if (!items->batch)
        return false;
    const uint32_t *batch = &items->pickle->cells.at[items->batch];
    items->keyed = batch[WFS_BATCH_SIZE] & 1;
    items->key = items->keyed ? batch[WFS_BATCH_VALUES + items->at++] : 0;
    items->value = batch[WFS_BATCH_VALUES + items->at++];
    if (items->at == batch[WFS_BATCH_SIZE] >> 1) {
        items->batch = batch[WFS_BATCH_NEXT];
        items->at = 0;
    }
    return true;
}

size_t wfs_py_unpack(const wfs_pickle *pickle, wfs_value sequence, wfs_value *items, size_t room)
{
    size_t count = 0;
    if (wfs_py_kind(pickle, sequence) == WFS_PY_SEQUENCE)
        for (wfs_py_items i = wfs_py_iterate(pickle, sequence); count < room && wfs_py_next(&i);)
            items[count++] = i.value;
    for (size_t i = count; i < room; i++)
        items[i] = 0;
    return count;
}

bool wfs_py_place(const wfs_pickle *pickle, wfs_value value, uint64_t *offset, uint64_t *length)
{
    wfs_kind kind = wfs_py_kind(pickle, value);
    if (kind != WFS_PY_STRING && kind != WFS_PY_BLOB)
        return false;
    const wfs_pickle_node *node = &pickle->nodes[value >> 1];
    const char *text = pickle->text + node->string.offset;
    memcpy(offset, text - sizeof(*offset), sizeof(*offset));
    *length = node->string.length;
    if (kind == WFS_PY_BLOB)
        memcpy(length, text, sizeof(*length));
    return true;
}

static wfs_slice part_of_name(const wfs_pickle *pickle, wfs_value value, size_t part)
{
    if (wfs_py_kind(pickle, value) == WFS_PY_OBJECT)
        value = wfs_py_part(pickle, value, WFS_PY_OBJECT, WFS_PY_CALLABLE);
    return wfs_py_string(pickle, wfs_py_part(pickle, value, WFS_PY_GLOBAL, part));
}

wfs_slice wfs_py_module(const wfs_pickle *pickle, wfs_value value)
{
    return part_of_name(pickle, value, 0);
}

wfs_slice wfs_py_name(const wfs_pickle *pickle, wfs_value value)
{
    return part_of_name(pickle, value, 1);
}

size_t wfs_py_arguments(const wfs_pickle *pickle, wfs_value object, wfs_value *items, size_t room)
{
    return wfs_py_unpack(pickle, wfs_py_part(pickle, object, WFS_PY_OBJECT, WFS_PY_ARGUMENTS),
                         items, room);
}

wfs_value wfs_py_state(const wfs_pickle *pickle, wfs_value object)
{
    return wfs_py_part(pickle, object, WFS_PY_OBJECT, WFS_PY_STATE);
}

wfs_value wfs_py_member(const wfs_pickle *pickle, wfs_value holder, const char *key)
{
    if (wfs_py_kind(pickle, holder) == WFS_PY_OBJECT)
        holder = wfs_py_state(pickle, holder);
    /* An object with slots has a pair for a state: its dict, and those. */
    wfs_value dicts[2] = {holder};
    if (wfs_py_kind(pickle, holder) == WFS_PY_SEQUENCE)
        wfs_py_unpack(pickle, holder, dicts, WFS_COUNT(dicts));
    for (size_t d = 0; d < WFS_COUNT(dicts); d++) {
        wfs_py_items i = wfs_py_iterate(pickle, dicts[d]);
        for (int seen = 0; seen < MAX_MEMBERS && wfs_py_next(&i); seen++)
            if (wfs_slice_is(wfs_py_string(pickle, i.key), key))
                return i.value;
    }
    return 0;
}

bool wfs_py_count(const wfs_pickle *pickle, wfs_value value, uint64_t *count)
{
    int64_t integer;
    if (!wfs_py_integer(pickle, value, &integer) || integer < 0)
        return false;
    *count = (uint64_t)integer;
    return true;
}

int wfs_py_counts(const wfs_pickle *pickle, wfs_value tuple, uint64_t *counts, int room)
{
    if (wfs_slice_is(wfs_py_name(pickle, tuple), "Size"))
        wfs_py_arguments(pickle, tuple, &tuple, 1);
    if (wfs_py_kind(pickle, tuple) != WFS_PY_SEQUENCE)
        return -1;
    int length = 0;
    for (wfs_py_items i = wfs_py_iterate(pickle, tuple); wfs_py_next(&i); length++) {
        if (length == room)
            return length + 1;
        if (!wfs_py_count(pickle, i.value, &counts[length]))
            return -1;
    }
    return length;
}
