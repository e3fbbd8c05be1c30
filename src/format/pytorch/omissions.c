/* Finds the tensor data in a pickle that is not served, so that nothing is left out silently.
 *
 * It counts by looking at every node, whatever leads to it. The search for names is only a help to
 * the reader, and may give up. */
#include "format/pytorch/array.h"
#include "format/pytorch/walk.h"

#define MAX_NAMES 8
#define MAX_DEPTH 256
/* Of one key in a name: enough to recognise it by. */
#define MAX_KEY 60

typedef struct search {
    const wfs_pickle *pickle;
    wfs_text path;
    wfs_text names;
    size_t named;
} search;

static void search_clear(search *s)
{
    wfs_text_clear(&s->path);
    wfs_text_clear(&s->names);
}

bool wfs_torch_is_module_table(wfs_slice key)
{
    return wfs_slice_is(key, "_modules") || wfs_slice_is(key, "_parameters") ||
           wfs_slice_is(key, "_buffers");
}

static void dismiss(const wfs_pickle *pickle, wfs_value value, size_t depth)
{
    wfs_pickle_node *node = wfs_py_node(pickle, value);
    if (!node || node->is_served || depth > MAX_DEPTH)
        return;
    node->is_served = true;
    for (wfs_py_items i = wfs_py_iterate(pickle, value); wfs_py_next(&i);)
        dismiss(pickle, i.value, depth + 1);
    for (size_t part = WFS_PY_ARGUMENTS; part <= WFS_PY_STATE; part++)
        dismiss(pickle, wfs_py_part(pickle, value, WFS_PY_OBJECT, part), depth + 1);
}

void wfs_torch_dismiss(const wfs_pickle *pickle, wfs_value value)
{
    dismiss(pickle, value, 0);
}

static bool is_unserved(const wfs_pickle *pickle, wfs_value value)
{
    const wfs_pickle_node *node = wfs_py_node(pickle, value);
    wfs_pickled_array array;
    return node->kind >= WFS_PY_PERSISTENT && !node->is_served &&
           (wfs_torch_is_storage(pickle, value) || wfs_pickled_array_of(pickle, value, &array));
}

static void visit(search *s, wfs_value value, size_t depth, bool by_position);

/* The places of a call's arguments mean nothing to a user, so only keys are named there. */
static void visit_items(search *s, wfs_value container, size_t depth, bool by_position)
{
    uint64_t position = 0;
    for (wfs_py_items i = wfs_py_iterate(s->pickle, container); wfs_py_next(&i); position++) {
        size_t length = s->path.length;
        wfs_slice key = wfs_py_string(s->pickle, i.key);
        if (wfs_py_kind(s->pickle, i.value) < WFS_PY_SEQUENCE)
            continue;
        if (key.length ? !wfs_torch_is_module_table(key) : by_position) {
            wfs_text_add(&s->path, ".", length > 0);
            wfs_text_add(&s->path, key.bytes, wfs_min(key.length, MAX_KEY));
            if (!key.length)
                wfs_text_number(&s->path, position);
        }
        visit(s, i.value, depth + 1, by_position || i.keyed);
        s->path.length = length;
    }
}

/* Each node is entered once. */
static void visit(search *s, wfs_value value, size_t depth, bool by_position)
{
    wfs_pickle_node *node = wfs_py_node(s->pickle, value);
    if (!node || node->marks || depth > MAX_DEPTH || s->named == MAX_NAMES)
        return;
    node->marks = 1;
    if (is_unserved(s->pickle, value) && s->path.length) {
        wfs_text_puts(&s->names, s->named++ ? ", " : ": ");
        wfs_text_printable(&s->names, s->path.data, s->path.length);
        return;
    }
    visit_items(s, value, depth, by_position);
    for (size_t part = WFS_PY_ARGUMENTS; part <= WFS_PY_STATE; part++)
        visit(s, wfs_py_part(s->pickle, value, WFS_PY_OBJECT, part), depth + 1, false);
}

int wfs_torch_report_omissions(const wfs_torch *torch, wfs_error *error)
{
    const wfs_pickle *pickle = torch->pickle;
    size_t count = 0;
    for (size_t i = 0; i < pickle->node_count; i++) {
        count += is_unserved(pickle, (wfs_value)(i << 1));
        pickle->nodes[i].marks = 0;
    }
    if (!count)
        return 0;
    WFS_AUTO(search) s = {.pickle = pickle};
    visit(&s, pickle->root, 0, true);
    wfs_text_puts(&s.names, s.named && s.named < count ? ", ..." : "");
    if (s.names.failed)
        return wfs_fail_memory(error);
    return wfs_builder_omit(torch->builder, error,
                            "tensors that no name leads to, such as keys, are left out (%zu)%s",
                            count, s.names.data);
}
