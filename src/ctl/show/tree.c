/* The names are sorted, so that those with a common start lie together, and each run of them grows
 * into a node. A node's `likeness` hashes all that is below it; numbered children with the same
 * likeness are layers of one kind, and are folded into the first as its twins.
 *
 * The nodes are in the tree's pool, and their labels point into the checkpoint's names. */
#include "ctl/show/tree.h"

#include <ctype.h>

#include "base/cleanup.h"
#include "base/hash.h"
#include "base/pool.h"
#include "base/slice.h"
#include "ctl/output.h"

/* What lies deeper is one part, dots and all. */
#define MAX_DEPTH 32
_Static_assert(2 * (MAX_DEPTH + 2) <= WFS_JSON_WRITER_DEPTH, "a node is an object and an array");
#define MAX_LAYER_DIGITS 9

typedef struct node {
    wfs_slice label;
    const wfs_tensor *tensor; /* or NULL */
    struct node *children;
    struct node *next;
    uint64_t tensors; /* in one of the layers that it stands for */
    uint64_t size;
    uint64_t likeness;  /* a hash of all but its label */
    struct node *twins; /* the next of the layers that are folded into the first */
    struct node *last_twin;
    uint64_t repeats;
} node;

typedef struct tree {
    const wfs_tensor **sorted;
    wfs_pool pool;
    wfs_text prefix; /* the lines to the left of the present node */
    wfs_text *out;
} tree;

static void tree_clear(tree *t)
{
    free(t->sorted);
    wfs_pool_clear(&t->pool);
    wfs_text_clear(&t->prefix);
}

static size_t count_digits(const char *text)
{
    return strspn(text, "0123456789");
}

/* The end of a name comes first, then that of a part. */
static int rank_at(const wfs_tensor *tensor, size_t at)
{
    if (at == tensor->name_length)
        return -2;
    if (tensor->name[at] == '.')
        return -1;
    return (unsigned char)tensor->name[at];
}

/* Numbers compare by value, since the longer of two is the larger. */
static int compare_naturally(const void *left, const void *right)
{
    const wfs_tensor *a = *(const wfs_tensor *const *)left;
    const wfs_tensor *b = *(const wfs_tensor *const *)right;
    size_t at = 0;
    while (rank_at(a, at) == rank_at(b, at) && at < a->name_length)
        at++;
    bool in_numbers =
        (isdigit((unsigned char)a->name[at]) && isdigit((unsigned char)b->name[at])) ||
        (at && isdigit((unsigned char)a->name[at - 1]));
    int order =
        in_numbers ? wfs_compare(count_digits(a->name + at), count_digits(b->name + at)) : 0;
    return order ? order : rank_at(a, at) - rank_at(b, at);
}

static bool is_layer(wfs_slice label)
{
    return label.length && label.length <= MAX_LAYER_DIGITS &&
           count_digits(label.bytes) == label.length &&
           (label.bytes[0] != '0' || label.length == 1);
}

/* Takes each numbered child that is like an earlier one off the list, as its twin. */
static bool fold(node *parent)
{
    WFS_AUTO(wfs_table) by_likeness = {0};
    WFS_AUTOFREE node **firsts = NULL;
    size_t count = 0;
    for (node **link = &parent->children, *n; (n = *link);) {
        const char *key = (const char *)&n->likeness;
        uint32_t first =
            is_layer(n->label) ? wfs_table_get(&by_likeness, key, sizeof(n->likeness)) : WFS_ABSENT;
        if (first < count) {
            firsts[first]->last_twin = firsts[first]->last_twin->twins = n;
            firsts[first]->repeats++;
            *link = n->next;
            continue;
        }
        if (is_layer(n->label) &&
            (!wfs_table_set(&by_likeness, key, sizeof(n->likeness), (uint32_t)count) ||
             !WFS_APPEND(firsts, count, n)))
            return false;
        link = &n->next;
    }
    return true;
}

static wfs_slice part_at(const wfs_tensor *tensor, size_t at, size_t depth)
{
    const char *dot =
        depth < MAX_DEPTH ? memchr(tensor->name + at, '.', tensor->name_length - at) : NULL;
    return (wfs_slice){tensor->name + at,
                       dot ? (size_t)(dot - tensor->name) - at : tensor->name_length - at};
}

/* TENSORS share their first AT bytes, a dot included; the first may end just before that dot. */
static bool grow(tree *t, node *parent, const wfs_tensor **tensors, size_t count, size_t at,
                 size_t depth)
{
    size_t first = 0;
    parent->repeats = 1;
    parent->last_twin = parent;
    if (count && tensors[0]->name_length < at) {
        const wfs_tensor *own = parent->tensor = tensors[first++];
        parent->tensors = 1;
        parent->size = own->size;
        parent->likeness =
            wfs_hash(wfs_hash_string(0, own->dtype), own->shape, own->rank * sizeof(uint64_t));
    }
    node **link = &parent->children;
    for (size_t end = first; first < count; first = end) {
        node *child = *link = wfs_pool_new(&t->pool, sizeof(node));
        if (!child)
            return false;
        wfs_slice label = child->label = part_at(tensors[first], at, depth);
        while (end < count && part_at(tensors[end], at, depth).length == label.length &&
               memcmp(tensors[end]->name + at, label.bytes, label.length) == 0)
            end++;
        if (!grow(t, child, tensors + first, end - first, at + label.length + 1, depth + 1))
            return false;
        parent->tensors += child->tensors;
        parent->size += child->size;
        parent->likeness =
            wfs_hash_number(wfs_hash(parent->likeness, label.bytes, label.length), child->likeness);
        link = &child->next;
    }
    return fold(parent);
}

/* Such as "0-2,5". */
static void add_label(wfs_text *out, const node *n)
{
    if (!n->twins)
        wfs_text_add(out, n->label.bytes, n->label.length);
    for (const node *first = n->twins ? n : NULL, *last; first; first = last->twins) {
        unsigned long start = strtoul(first->label.bytes, NULL, 10);
        unsigned long end = start;
        for (last = first; last->twins && strtoul(last->twins->label.bytes, NULL, 10) == end + 1;
             end++)
            last = last->twins;
        wfs_text_printf(out, "%s%lu", first == n ? "" : ",", start);
        if (end > start)
            wfs_text_printf(out, "-%lu", end);
    }
}

/* A node with nothing but one child shares a line with it. Returns the last of them. */
static const node *join_labels(wfs_text *label, const node *n, uint64_t *repeats)
{
    for (*repeats = 1;; n = n->children) {
        add_label(label, n);
        *repeats *= n->repeats;
        if (n->tensor || n->children->next)
            return n;
        wfs_text_puts(label, ".");
    }
}

static void add_members(wfs_json *json, const node *n, uint64_t times)
{
    wfs_json_number(json, "tensors", n->tensors * times);
    wfs_json_number(json, "size", n->size * times);
    if (n->tensor)
        wfs_json_tensor_type(json, n->tensor);
    wfs_json_array(json, "children");
    for (const node *child = n->children; child; child = child->next) {
        WFS_AUTO(wfs_text) label = {0};
        uint64_t repeats;
        const node *last = join_labels(&label, child, &repeats);
        json->out->failed |= label.failed;
        wfs_json_object(json, NULL);
        wfs_json_bytes(json, "name", label.data, label.length);
        wfs_json_number(json, "repeats", repeats);
        add_members(json, last, times * repeats);
        wfs_json_end(json);
    }
    wfs_json_end(json);
}

static void add_lines(tree *t, const node *n, uint64_t times, bool is_top)
{
    wfs_text *out = t->out;
    size_t indent = t->prefix.length;
    for (const node *child = n->children; child; child = child->next) {
        WFS_AUTO(wfs_text) label = {0};
        uint64_t repeats;
        const node *last = join_labels(&label, child, &repeats);
        out->failed |= label.failed || t->prefix.failed;
        wfs_text_printf(out, "%10s  ", WFS_SIZE(last->size * times * repeats));
        wfs_text_add(out, t->prefix.data, indent);
        if (!is_top)
            wfs_text_puts(out, child->next ? "├─ " : "└─ ");
        wfs_text_printable(out, label.data, label.length);
        if (repeats > 1)
            wfs_text_printf(out, " (×%ju)", (uintmax_t)repeats);
        if (last->tensor) {
            wfs_text_puts(out, "  ");
            wfs_text_safe(out, last->tensor->dtype);
            wfs_text_puts(out, " ");
            wfs_text_shape(out, last->tensor->shape, last->tensor->rank);
        }
        wfs_text_puts(out, "\n");
        if (!is_top)
            wfs_text_puts(&t->prefix, child->next ? "│  " : "   ");
        add_lines(t, last, times * repeats, false);
        t->prefix.length = indent;
    }
}

void wfs_tree_text(wfs_text *out, const wfs_checkpoint *checkpoint, bool json)
{
    size_t count = wfs_checkpoint_count(checkpoint);
    WFS_AUTO(tree) t = {calloc(count + 1, sizeof(wfs_tensor *)), .out = out};
    for (size_t i = 0; t.sorted && i < count; i++)
        t.sorted[i] = wfs_checkpoint_tensor(checkpoint, i);
    if (t.sorted)
        qsort(t.sorted, count, sizeof(wfs_tensor *), compare_naturally);
    node top = {0};
    if (!t.sorted || !grow(&t, &top, t.sorted, count, 0, 0)) {
        out->failed = true;
    } else if (json) {
        wfs_json writer = {out};
        wfs_json_object(&writer, NULL);
        add_members(&writer, &top, 1);
        wfs_json_finish(&writer);
    } else {
        add_lines(&t, &top, 1, true);
    }
}
