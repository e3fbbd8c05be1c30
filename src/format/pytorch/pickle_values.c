/* Looks at the values of a loaded pickle. Any value may be asked any question. */
#include "format/pytorch/pickle_values.h"

void wfs_pickle_clear(wfs_pickle *pickle)
{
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
    items->keyed = batch[1] & 1;
    items->key = items->keyed ? batch[2 + items->at++] : 0;
    items->value = batch[2 + items->at++];
    if (items->at == batch[1] >> 1) {
        items->batch = batch[0];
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
