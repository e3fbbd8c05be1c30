/* Finds the tensor data in a pickle that is not served, so that nothing is left out silently.
 *
 * It counts by looking at every node, whatever leads to it. The search for names is only a help to
 * the reader, and may give up. */
#include "format/pytorch/torch.h"

#define MAX_NAMES 8
#define MAX_DEPTH 256
/* Of one key in a name: enough to recognise it by. */
#define MAX_KEY 60

typedef struct search {
    const wfs_pickle *pickle;
    bool (*is_wanted)(const wfs_pickle *pickle, wfs_value value);
    wfs_text path;
    wfs_text names;
    size_t named;
} search;

static void search_clear(search *s)
{
    wfs_text_clear(&s->path);
    wfs_text_clear(&s->names);
}

static bool is_unserved_storage(const wfs_pickle *pickle, wfs_value value)
{
    wfs_torch_storage storage;
    return wfs_py_kind(pickle, value) == WFS_PY_PERSISTENT &&
           !wfs_py_node(pickle, value)->is_served && wfs_torch_storage_of(pickle, value, &storage);
}

/* An array pickles as one of two calls, and a masked array as a third. */
static bool is_numpy_array(const wfs_pickle *pickle, wfs_value value)
{
    wfs_value callable = wfs_py_part(pickle, value, WFS_PY_OBJECT, WFS_PY_CALLABLE);
    wfs_slice module = wfs_py_string(pickle, wfs_py_part(pickle, callable, WFS_PY_GLOBAL, 0));
    wfs_slice name = wfs_py_string(pickle, wfs_py_part(pickle, callable, WFS_PY_GLOBAL, 1));
    return wfs_slice_starts(module, "numpy") &&
           (wfs_slice_is(name, "_reconstruct") || wfs_slice_is(name, "_frombuffer") ||
            wfs_slice_is(name, "_mareconstruct"));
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
    if (s->is_wanted(s->pickle, value) && s->path.length) {
        wfs_text_puts(&s->names, s->named++ ? ", " : ": ");
        wfs_text_printable(&s->names, s->path.data, s->path.length);
        return;
    }
    visit_items(s, value, depth, by_position);
    for (size_t part = WFS_PY_ARGUMENTS; part <= WFS_PY_STATE; part++)
        visit(s, wfs_py_part(s->pickle, value, WFS_PY_OBJECT, part), depth + 1, false);
}

static int report(const wfs_torch *torch, bool (*is_wanted)(const wfs_pickle *, wfs_value),
                  const char *what, wfs_error *error)
{
    const wfs_pickle *pickle = torch->pickle;
    size_t count = 0;
    for (size_t i = 0; i < pickle->node_count; i++) {
        count += is_wanted(pickle, (wfs_value)(i << 1));
        pickle->nodes[i].marks = 0;
    }
    if (!count)
        return 0;
    WFS_AUTO(search) s = {.pickle = pickle, .is_wanted = is_wanted};
    visit(&s, pickle->root, 0, true);
    wfs_text_puts(&s.names, s.named && s.named < count ? ", ..." : "");
    if (s.names.failed)
        return wfs_fail_memory(error);
    return wfs_builder_omit(torch->builder, error, "%s are left out (%zu)%s", what, count,
                            s.names.data);
}

int wfs_torch_report_omissions(const wfs_torch *torch, wfs_error *error)
{
    WFS_TRY(report(torch, is_unserved_storage,
                   "tensors that are attributes of other tensors, or keys,", error));
    return report(torch, is_numpy_array, "NumPy arrays in a pickle", error);
}
