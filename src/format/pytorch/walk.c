/* A depth-first walk from the pickle's root. `name` grows by a segment on the way down and is cut
 * back on the way up, so at a tensor it is that tensor's name. A tensor that several paths lead to
 * gets each of their names, as in a state_dict with tied weights.
 *
 * The graph may have cycles, and sharing that makes its paths countless. So nodes are marked (see
 * below), and steps, names and tensors are counted against limits. The walk runs twice: the first
 * pass only counts, which refuses a pickle that is too large before any tensor is built.
 *
 * The walk borrows the pickle and the builder, and owns only `name`. */
#include "format/pytorch/walk.h"

#include <assert.h>

#include "format/pytorch/array.h"

/* A module pickled whole nests three levels for each of its own. */
#define MAX_DEPTH 256
/* Shared subtrees are walked once for each path to them, which can double at every level. */
#define MAX_STEPS 32000000
#define MAX_NAME_BYTES (128 * WFS_MIB)
/* Values at the top, such as the epoch, are shown as metadata if they are this small and few. */
#define MAX_NOTE 4096
#define MAX_NOTES 1000

/* Copying this many bytes of a key takes as long as a step, and printing a float this many steps.
 */
#define BYTES_PER_STEP 64
#define STEPS_PER_FLOAT 64

/* The marks of a node. */
enum {
    /* The walk is inside it, so entering it again would be a cycle. */
    ON_PATH = 1,
    /* It was walked, and holds no tensor. */
    BARREN = 2,
    /* Attributes may lead from each tensor to all the others, so they enter nothing twice. */
    SEEN_AS_ATTRIBUTE = 4,
};

static void wfs_walk_clear(wfs_walk *w)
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

wfs_walk_mark wfs_walk_push(wfs_walk *w, const char *segment)
{
    wfs_walk_mark mark = {w->name.length, w->segments};
    if (segment) {
        wfs_text_add(&w->name, ".", w->segments++ > 0);
        wfs_text_puts(&w->name, segment);
        w->plain_key = false;
    }
    return mark;
}

void wfs_walk_pop(wfs_walk *w, wfs_walk_mark mark)
{
    w->name.length = mark.length;
    wfs_text_extend(&w->name, 0);
    w->segments = mark.segments;
    w->plain_key = false;
}

/* A key that is neither a string nor a scalar is replaced by its position. */
static void add_segment(wfs_walk *w, const wfs_py_items *item, uint64_t position)
{
    wfs_slice key = wfs_py_string(w->pickle, item->key);
    w->plain_key =
        w->depth == 1 && !w->segments && wfs_py_kind(w->pickle, item->key) == WFS_PY_STRING;
    wfs_text_add(&w->name, ".", w->segments++ > 0);
    if (wfs_py_kind(w->pickle, item->key) == WFS_PY_STRING)
        wfs_text_add(&w->name, key.bytes, wfs_min(key.length, WFS_MAX_NAME + 1));
    else if (!item->keyed || !add_scalar(&w->name, w->pickle, item->key, false))
        wfs_text_number(&w->name, position);
}

static int add_note(wfs_walk *w, wfs_slice key, wfs_value value)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_slice string = wfs_py_string(w->pickle, value);
    if (!key.length || key.length + string.length > MAX_NOTE || w->notes == MAX_NOTES)
        return 0;
    if (wfs_py_kind(w->pickle, value) == WFS_PY_STRING)
        wfs_text_json(&json, string.bytes, string.length);
    else if (!add_scalar(&json, w->pickle, value, true))
        return 0;
    w->notes++;
    if (json.failed)
        return wfs_fail_memory(w->error);
    return wfs_builder_metadata(w->torch->builder, key, json.data, w->error);
}

/* Looks at an entry at the top, whose tensors are those from FIRST on. */
static int note_top_entry(wfs_walk *w, const wfs_py_items *item, size_t first)
{
    static const char *const subtrees[] = {"state_dict", "model", "module"};
    wfs_slice key = wfs_py_string(w->pickle, item->key);
    size_t end = w->torch->builder->manifest->tensor_count;
    w->optimizer |= wfs_slice_is(key, "param_groups");
    for (size_t i = 0; i < WFS_COUNT(subtrees); i++) {
        if (wfs_slice_is(key, subtrees[i]) && end > first &&
            !wfs_torch_is_tensor(w->torch, item->value)) {
            w->subtrees++;
            w->subtree = subtrees[i];
            w->subtree_first = first;
            w->subtree_end = end;
        }
    }
    return add_note(w, key, item->value);
}

/* IS_STATE says that VALUE holds an object's members, among which may be a module's tables. */
static int visit(wfs_walk *w, wfs_value value, bool is_state);

static bool may_hold_tensors(const wfs_walk *w, wfs_value value)
{
    wfs_kind kind = wfs_py_kind(w->pickle, value);
    return kind >= WFS_PY_SEQUENCE && kind != WFS_PY_GLOBAL &&
           !(wfs_py_node(w->pickle, value)->marks & (ON_PATH | BARREN));
}

int wfs_walk_take_steps(wfs_walk *w, uint64_t count)
{
    uint64_t *steps = &w->torch->cost->steps[w->counting];
    *steps += count;
    if (*steps > MAX_STEPS)
        return wfs_builder_fail(w->torch->builder, w->error,
                                "the pickle expands past the limit of %d values", MAX_STEPS);
    return 0;
}

static int visit_item(wfs_walk *w, const wfs_py_items *item, uint64_t position, bool is_state)
{
    size_t first = w->torch->builder->manifest->tensor_count;
    WFS_TRY(wfs_walk_take_steps(w, 1));
    if (may_hold_tensors(w, item->value)) {
        wfs_walk_mark mark = wfs_walk_push(w, NULL);
        if (!is_state || !wfs_torch_is_module_table(wfs_py_string(w->pickle, item->key)))
            add_segment(w, item, position);
        uint64_t steps = (w->name.length - mark.length) / BYTES_PER_STEP;
        if (wfs_py_kind(w->pickle, item->key) == WFS_PY_FLOAT)
            steps += STEPS_PER_FLOAT;
        WFS_TRY(wfs_walk_take_steps(w, steps));
        WFS_TRY(visit(w, item->value, false));
        wfs_walk_pop(w, mark);
    }
    bool is_at_top = w->depth == 1 && !w->segments && !is_state;
    if (is_at_top && !w->counting)
        return note_top_entry(w, item, first);
    return 0;
}

static int visit_items(wfs_walk *w, wfs_value container, bool is_state)
{
    uint64_t position = 0;
    for (wfs_py_items i = wfs_py_iterate(w->pickle, container); wfs_py_next(&i); position++)
        WFS_TRY(visit_item(w, &i, position, is_state));
    return 0;
}

/* Python 2 gives an OrderedDict its items as an argument: a list of pairs. */
static int visit_pairs(wfs_walk *w, wfs_value list)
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

static int visit_below(wfs_walk *w, const char *segment, wfs_value value, bool is_state)
{
    WFS_TRY(wfs_walk_take_steps(w, 1));
    if (!may_hold_tensors(w, value))
        return 0;
    wfs_walk_mark mark = wfs_walk_push(w, segment);
    WFS_TRY(visit(w, value, is_state));
    wfs_walk_pop(w, mark);
    return 0;
}

int wfs_walk_below(wfs_walk *w, const char *segment, wfs_value value)
{
    return visit_below(w, segment, value, false);
}

int wfs_walk_state(wfs_walk *w, wfs_value state)
{
    /* With slots, it is a pair: the dict, and those. */
    wfs_value dicts[3];
    if (wfs_py_unpack(w->pickle, state, dicts, WFS_COUNT(dicts)) != 2 ||
        wfs_py_kind(w->pickle, dicts[1]) != WFS_PY_DICT)
        return visit_items(w, state, true);
    WFS_TRY(visit_items(w, dicts[0], true));
    return visit_items(w, dicts[1], true);
}

/* Some calls only carry a value, and add nothing to the names that a state_dict has. */
static int visit_arguments(wfs_walk *w, wfs_value object)
{
    wfs_slice name = wfs_py_name(w->pickle, object);
    wfs_value first;
    wfs_py_arguments(w->pickle, object, &first, 1);
    if (wfs_slice_is(name, "OrderedDict"))
        return visit_pairs(w, first);
    if (wfs_slice_is(name, "OptimizedModule"))
        return wfs_walk_below(w, "_orig_mod", first);
    if (wfs_slice_is(name, "reduce_graph_module") || wfs_slice_is(name, "deserialize_graphmodule"))
        return visit_below(w, NULL, first, true);
    if (wfs_slice_is(wfs_py_module(w->pickle, object), "torch.jit._pickle"))
        return wfs_walk_below(w, NULL, first);
    return visit_items(w, wfs_py_part(w->pickle, object, WFS_PY_OBJECT, WFS_PY_ARGUMENTS), false);
}

static int visit_object(wfs_walk *w, wfs_value object)
{
    wfs_pickled_array array;
    if (wfs_pickled_array_of(w->pickle, object, &array)) {
        /* np.save makes an array of no dimensions around whatever is not one. */
        wfs_value only;
        wfs_py_node(w->pickle, object)->is_served = true;
        if (wfs_py_unpack(w->pickle, array.shape, &only, 1))
            return visit_items(w, array.data, false);
        wfs_py_unpack(w->pickle, array.data, &only, 1);
        return wfs_walk_below(w, NULL, only);
    }
    WFS_TRY(visit_arguments(w, object));
    WFS_TRY(visit_items(w, object, false));
    return visit_below(w, NULL, wfs_py_state(w->pickle, object), true);
}

static wfs_naming naming_of(const wfs_walk *w)
{
    if (w->plain_key)
        return WFS_NAME_GIVEN;
    if (w->in_attribute || w->part_of)
        return WFS_NAME_INNER;
    return WFS_NAME_JOINED;
}

int wfs_walk_count(wfs_walk *w, wfs_tensor_spec *spec)
{
    const wfs_builder *builder = w->torch->builder;
    if (w->name.failed)
        return wfs_fail_memory(w->error);
    uint64_t *name_bytes = &w->torch->cost->name_bytes[w->counting];
    *name_bytes += w->name.length;
    if (*name_bytes > MAX_NAME_BYTES)
        return wfs_builder_fail(builder, w->error, "the tensors' names expand past the limit of %s",
                                WFS_SIZE(MAX_NAME_BYTES));
    /* While it counts, the manifest has only the tensors of earlier pickles. */
    size_t before = w->found++;
    if (w->counting)
        before += builder->manifest->tensor_count;
    if (before == WFS_MAX_TENSORS)
        return wfs_builder_fail(builder, w->error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    *spec = (wfs_tensor_spec){
        .name = {w->name.data, w->name.length}, .naming = naming_of(w), .part_of = w->part_of};
    return 0;
}

static int visit(wfs_walk *w, wfs_value value, bool is_state)
{
    wfs_pickle_node *node = wfs_py_node(w->pickle, value);
    assert(node && !(node->marks & ON_PATH));
    bool is_tensor = wfs_torch_is_tensor(w->torch, value);
    /* A tensor that is spent still gets this name, but its attributes are not entered. */
    bool is_spent =
        w->in_attribute && (node->marks & SEEN_AS_ATTRIBUTE || w->depth >= MAX_DEPTH / 2);
    if (is_spent && !is_tensor)
        return 0;
    size_t deepest = is_tensor ? 2 * MAX_DEPTH : MAX_DEPTH;
    if (w->depth >= deepest)
        return wfs_builder_fail(w->torch->builder, w->error,
                                "the pickle nests deeper than the limit of %d", MAX_DEPTH);
    size_t first = w->found;
    node->marks |= ON_PATH;
    if (w->in_attribute)
        node->marks |= SEEN_AS_ATTRIBUTE;
    w->plain_key &= is_tensor;
    w->depth++;
    if (is_tensor)
        WFS_TRY(wfs_walk_tensor(w, value, !is_spent));
    else if (node->kind == WFS_PY_OBJECT)
        WFS_TRY(visit_object(w, value));
    else
        WFS_TRY(visit_items(w, value, is_state));
    w->depth--;
    node->marks &= ~ON_PATH;
    if (w->found == first && !w->in_attribute)
        node->marks |= BARREN;
    return 0;
}

static void mark_subtree(const wfs_walk *w)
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

static int visit_root(wfs_walk *w)
{
    for (size_t i = 0; i < w->pickle->node_count; i++)
        w->pickle->nodes[i].marks = 0;
    wfs_slice prefix = w->torch->prefix;
    wfs_text_add(&w->name, prefix.bytes ? prefix.bytes : "", prefix.length);
    w->segments = prefix.bytes != NULL;
    if (!w->counting)
        WFS_TRY(add_note(w, prefix, w->pickle->root));
    return wfs_walk_below(w, NULL, w->pickle->root);
}

int wfs_torch_walk(const wfs_torch *torch, size_t *found, wfs_error *error)
{
    WFS_AUTO(wfs_walk) counting = {torch, torch->pickle, error, .counting = true};
    WFS_AUTO(wfs_walk) w = {torch, torch->pickle, error};
    WFS_TRY(visit_root(&counting));
    WFS_TRY(visit_root(&w));
    if (w.subtrees == 1 && torch->builder->shard_count == 1)
        mark_subtree(&w);
    torch->builder->manifest->training_state |= w.optimizer && !w.subtrees;
    if (found)
        *found = w.found;
    return wfs_torch_report_omissions(torch, error);
}
