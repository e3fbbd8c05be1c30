/* Finds the tensors in a pickle, and names each by the keys and positions that lead to it. */

#include "format/pytorch/torch.h"

/* A module pickled whole nests three levels for each of its own. */
#define MAX_DEPTH 256
/* Shared subtrees are walked once for each path to them, which can double at every level. */
#define MAX_STEPS 32000000
#define MAX_NAME_BYTES (128 * WFS_MIB)
/* Values at the top, such as the epoch, are shown as metadata if they are this small and few. */
#define MAX_NOTE 4096
#define MAX_NOTES 1000

enum {
    ON_PATH = 1,
    BARREN = 2
};

typedef struct walk {
    const wfs_torch *torch;
    const wfs_pickle *pickle;
    size_t found;  /* tensors, with those of earlier shards */
    bool counting; /* the first pass builds no tensor, so that too many are refused cheaply */
    wfs_text name;
    size_t segments;
    bool plain_key; /* the name is one string key at the top, and so is nobody's invention */
    size_t depth;
    uint64_t steps;
    uint64_t name_bytes;
    size_t notes;
    /* The entries at the top that are named as a model's weights usually are, and hold tensors. */
    size_t subtrees;
    const char *subtree;
    size_t subtree_first;
    size_t subtree_end;
    bool optimizer;
    wfs_error *error;
} walk;

static void walk_clear(walk *w)
{
    wfs_text_clear(&w->name);
}

/* Appends a None, bool or number, as JSON or as Python prints it. False for any other value. */
static bool add_scalar(wfs_text *text, const wfs_pickle *pickle, wfs_value value, bool json)
{
    int64_t integer;
    wfs_kind kind = wfs_py_kind(pickle, value);
    if (wfs_py_integer(pickle, value, &integer)) {
        wfs_text_add(text, "-", integer < 0);
        wfs_text_number(text, integer < 0 ? -(uint64_t)integer : (uint64_t)integer);
    } else if (kind == WFS_PY_FLOAT) {
        wfs_text_real(text, wfs_py_node(pickle, value)->real, false);
    } else if (kind == WFS_PY_BOOL && wfs_py_is_true(pickle, value)) {
        wfs_text_puts(text, json ? "true" : "True");
    } else if (kind == WFS_PY_BOOL) {
        wfs_text_puts(text, json ? "false" : "False");
    } else if (kind == WFS_PY_NONE) {
        wfs_text_puts(text, json ? "null" : "None");
    }
    return kind <= WFS_PY_FLOAT;
}

/* A key that is neither a string nor a scalar is replaced by its position. */
static void add_segment(walk *w, const wfs_py_items *item, uint64_t position)
{
    wfs_slice key = wfs_py_string(w->pickle, item->key);
    w->plain_key = w->depth == 1 && wfs_py_kind(w->pickle, item->key) == WFS_PY_STRING;
    wfs_text_add(&w->name, ".", w->segments++ > 0);
    if (wfs_py_kind(w->pickle, item->key) == WFS_PY_STRING)
        wfs_text_add(&w->name, key.bytes, wfs_min(key.length, WFS_MAX_NAME + 1));
    else if (!item->keyed || !add_scalar(&w->name, w->pickle, item->key, false))
        wfs_text_number(&w->name, position);
}

static int add_note(walk *w, const wfs_py_items *item)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_slice key = wfs_py_string(w->pickle, item->key);
    wfs_slice string = wfs_py_string(w->pickle, item->value);
    if (!key.length || key.length + string.length > MAX_NOTE || w->notes == MAX_NOTES)
        return 0;
    if (wfs_py_kind(w->pickle, item->value) == WFS_PY_STRING)
        wfs_text_json(&json, string.bytes, string.length);
    else if (!add_scalar(&json, w->pickle, item->value, true))
        return 0;
    w->notes++;
    return json.failed ? wfs_fail_memory(w->error)
                       : wfs_builder_metadata(w->torch->builder, key, json.data, w->error);
}

/* Looks at an entry at the top, whose tensors are those from FIRST on. */
static int note_top_entry(walk *w, const wfs_py_items *item, size_t first)
{
    static const char *const subtrees[] = {"state_dict", "model", "module"};
    wfs_slice key = wfs_py_string(w->pickle, item->key);
    w->optimizer |= wfs_slice_is(key, "param_groups");
    for (size_t i = 0; i < WFS_COUNT(subtrees); i++) {
        if (wfs_slice_is(key, subtrees[i]) && w->found > first &&
            !wfs_torch_is_tensor(w->pickle, item->value)) {
            w->subtrees++;
            w->subtree = subtrees[i];
            w->subtree_first = first;
            w->subtree_end = w->found;
        }
    }
    return add_note(w, item);
}

static int visit(walk *w, wfs_value value, bool is_state);

static bool may_hold_tensors(const walk *w, wfs_value value)
{
    wfs_kind kind = wfs_py_kind(w->pickle, value);
    return kind >= WFS_PY_SEQUENCE && kind != WFS_PY_GLOBAL &&
           !wfs_py_node(w->pickle, value)->marks;
}

bool wfs_torch_is_module_table(wfs_slice key)
{
    return wfs_slice_is(key, "_modules") || wfs_slice_is(key, "_parameters") ||
           wfs_slice_is(key, "_buffers");
}

static int take_steps(walk *w, uint64_t count)
{
    w->steps += count;
    if (w->steps > MAX_STEPS)
        return wfs_builder_fail(w->torch->builder, w->error,
                                "the pickle expands past the limit of %d values", MAX_STEPS);
    return 0;
}

static int visit_item(walk *w, const wfs_py_items *item, uint64_t position, bool is_state)
{
    size_t length = w->name.length;
    size_t segments = w->segments;
    size_t first = w->found;
    WFS_TRY(take_steps(w, 1));
    if (may_hold_tensors(w, item->value)) {
        if (!is_state || !wfs_torch_is_module_table(wfs_py_string(w->pickle, item->key)))
            add_segment(w, item, position);
        /* Copying a long key, or printing a float, costs many steps' worth of time. */
        bool is_float = wfs_py_kind(w->pickle, item->key) == WFS_PY_FLOAT;
        WFS_TRY(take_steps(w, (w->name.length - length) / 64 + (is_float ? 64 : 0)));
        WFS_TRY(visit(w, item->value, false));
        w->name.length = length;
        w->segments = segments;
        w->plain_key = false;
    }
    return w->counting && segments == 0 && !is_state && w->depth == 1
               ? note_top_entry(w, item, first)
               : 0;
}

static int visit_items(walk *w, wfs_value container, bool is_state)
{
    uint64_t position = 0;
    for (wfs_py_items i = wfs_py_iterate(w->pickle, container); wfs_py_next(&i); position++)
        WFS_TRY(visit_item(w, &i, position, is_state));
    return 0;
}

/* Python 2 gives an OrderedDict its items as an argument: a list of pairs. */
static int visit_pairs(walk *w, wfs_value list)
{
    uint64_t position = 0;
    for (wfs_py_items i = wfs_py_iterate(w->pickle, list); wfs_py_next(&i); position++) {
        wfs_value pair[2] = {0};
        bool is_pair = !i.keyed && wfs_py_unpack(w->pickle, i.value, pair, 2) == 2;
        wfs_py_items item = {.keyed = true, .key = pair[0], .value = pair[1]};
        WFS_TRY(visit_item(w, is_pair ? &item : &i, position, false));
    }
    return 0;
}

static int visit_object(walk *w, wfs_value object)
{
    const wfs_pickle *pickle = w->pickle;
    wfs_value callable = wfs_py_part(pickle, object, WFS_PY_OBJECT, WFS_PY_CALLABLE);
    wfs_value arguments = wfs_py_part(pickle, object, WFS_PY_OBJECT, WFS_PY_ARGUMENTS);
    wfs_slice class_name = wfs_py_string(pickle, wfs_py_part(pickle, callable, WFS_PY_GLOBAL, 1));
    wfs_value only;
    wfs_py_unpack(pickle, arguments, &only, 1);
    WFS_TRY(wfs_slice_is(class_name, "OrderedDict") ? visit_pairs(w, only)
                                                    : visit_items(w, arguments, false));
    WFS_TRY(visit_items(w, object, false));
    wfs_value state = wfs_py_part(pickle, object, WFS_PY_OBJECT, WFS_PY_STATE);
    return may_hold_tensors(w, state) ? visit(w, state, true) : 0;
}

static int add_tensor(walk *w, wfs_value value)
{
    w->name_bytes += w->name.length;
    if (w->name.failed)
        return wfs_fail_memory(w->error);
    if (w->name_bytes > MAX_NAME_BYTES)
        return wfs_builder_fail(w->torch->builder, w->error,
                                "the tensors' names expand past the limit of %s",
                                WFS_SIZE(MAX_NAME_BYTES));
    if (w->found++ == WFS_MAX_TENSORS)
        return wfs_builder_fail(w->torch->builder, w->error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    if (w->counting)
        return 0;
    wfs_tensor_spec spec = {.name = {w->name.data, w->name.length}, .made_up_name = !w->plain_key};
    if (!w->segments)
        spec.name = wfs_slice_of("tensor");
    WFS_TRY(wfs_torch_add_tensor(w->torch, value, spec, w->error));
    /* Its shape and its strides were walked too. */
    return take_steps(w, 2 * w->torch->builder->manifest->tensors[w->found - 1].info.rank);
}

/* What is on the path is not entered again, which ends cycles; nor is what held no tensor. */
static int visit(walk *w, wfs_value value, bool is_state)
{
    if (wfs_torch_is_tensor(w->pickle, value))
        return add_tensor(w, value);
    if (w->depth == MAX_DEPTH)
        return wfs_builder_fail(w->torch->builder, w->error,
                                "the pickle nests deeper than the limit of %d", MAX_DEPTH);
    wfs_pickle_node *node = wfs_py_node(w->pickle, value);
    size_t first = w->found;
    node->marks = ON_PATH;
    w->plain_key = false;
    w->depth++;
    WFS_TRY(node->kind == WFS_PY_OBJECT ? visit_object(w, value) : visit_items(w, value, is_state));
    w->depth--;
    node->marks = w->found > first ? 0 : BARREN;
    return 0;
}

static void mark_subtree(const walk *w)
{
    wfs_builder *builder = w->torch->builder;
    builder->manifest->subtree = w->subtree;
    for (size_t i = w->subtree_first; i < w->subtree_end; i++)
        builder->manifest->tensors[i].in_subtree = true;
    wfs_builder_warn(builder,
                     "a converted file under aligned/ holds just the %zu tensors under %s, "
                     "without that prefix",
                     w->subtree_end - w->subtree_first, w->subtree);
}

static int visit_root(walk *w)
{
    for (size_t i = 0; i < w->pickle->node_count; i++)
        w->pickle->nodes[i].marks = 0;
    w->found = w->torch->builder->manifest->tensor_count;
    wfs_text_puts(&w->name, "");
    return may_hold_tensors(w, w->pickle->root) ? visit(w, w->pickle->root, false) : 0;
}

int wfs_torch_walk(const wfs_torch *torch, wfs_error *error)
{
    WFS_AUTO(walk) first = {torch, torch->pickle, .counting = true, .error = error};
    WFS_AUTO(walk) second = {torch, torch->pickle, .error = error};
    WFS_TRY(visit_root(&first));
    WFS_TRY(visit_root(&second));
    if (first.subtrees == 1 && torch->builder->shard_count == 1)
        mark_subtree(&first);
    torch->builder->manifest->training_state |= first.optimizer && !first.subtrees;
    return wfs_torch_report_omissions(torch, error);
}
