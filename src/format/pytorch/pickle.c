/* The pickle machine.
 *
 * A pickle is a program for a stack machine: its instructions push values, fold the top ones into a
 * container or a call, and keep values in a memo for later. A mark notes the height of the stack,
 * for an instruction that takes any number of values. This runs the program as Python would, but
 * where Python imports or calls, it only makes a node that records what was asked for.
 *
 * The machine owns the stack, the marks and the memo, which hold numbers of nodes and end with the
 * load. The nodes, their cells and their text are the pickle's (see pickle_values.h). All of these
 * grow through reserve, which enforces the limit on memory and moves them, so no pointer into one
 * is kept across a push. */
#include "format/pytorch/pickle.h"

#include <assert.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/text.h"
#include "format/files/unread.h"
#include "format/pytorch/pickle_opcodes.h"

/* A tensor takes about 32 instructions and 300 bytes of graph. */
#define MAX_INSTRUCTIONS 64000000
#define MAX_MEMORY (512 * WFS_MIB)
/* One that describes a distributed checkpoint takes this many times as much for each. */
#define ROOMY 4
#define NEWEST_PROTOCOL 5
/* Longer bytes are an array's, and are passed over. Python 2 has one type for text too. */
#define MAX_KEPT_BYTES 255
#define MAX_KEPT_OLD_STRING 4096
/* Picklers number the memo in order, leaving few gaps; a wild number must not size the table. */
#define SPARE_SLOTS 65536

/* A slot of the memo that holds nothing. */
#define UNSET UINT32_MAX
/* In place of a count of values: all that lie above the newest mark. */
#define MARKED SIZE_MAX
/* In place of the longest string that is kept: all of any length are. */
#define TEXT UINT64_MAX

/* The first three nodes, which prepare makes. */
#define PY_NONE WFS_PY_NODE(0)
#define PY_FALSE WFS_PY_NODE(1)
#define PY_TRUE WFS_PY_NODE(2)

typedef struct machine {
    wfs_pickle *pickle;
    wfs_pickle_input *input;
    uint64_t start;
    uint64_t allowance; /* times the usual limits */
    wfs_words stack;
    wfs_words marks; /* heights of the stack */
    wfs_words memo;
    size_t memoized;
    uint64_t memory;
    bool has_protocol; /* it has said which it is, as each does from 2 on */
    wfs_error *error;
} machine;

static void machine_clear(machine *m)
{
    free(m->stack.at);
    free(m->marks.at);
    free(m->memo.at);
}

#define fail(m, ...) wfs_builder_fail((m)->input->builder, (m)->error, __VA_ARGS__)

static int fail_damaged(const machine *m, const char *why)
{
    return fail(m, "the pickle is damaged before its byte %ju: %s",
                (uintmax_t)(m->input->at - m->start), why);
}

/* Grows by a quarter, so that the limit on memory is met by what is used rather than reserved. */
static int reserve(machine *m, void *array, size_t *capacity, uint64_t wanted, size_t item_size)
{
    if (wanted <= *capacity)
        return 0;
    wanted += wanted / 4 + 64;
    m->memory += (wanted - *capacity) * item_size;
    if (m->memory > MAX_MEMORY * m->allowance)
        return fail(m, "the pickle expands past the limit of %s",
                    WFS_SIZE(MAX_MEMORY * m->allowance));
    void *grown = realloc(*(void **)array, wanted * item_size);
    if (!grown)
        return wfs_fail_memory(m->error);
    *(void **)array = grown;
    *capacity = wanted;
    return 0;
}

static int append(machine *m, wfs_words *words, uint32_t word)
{
    WFS_TRY(reserve(m, &words->at, &words->capacity, words->count + 1, sizeof(word)));
    words->at[words->count++] = word;
    return 0;
}

static int push_node(machine *m, wfs_pickle_node node)
{
    wfs_pickle *p = m->pickle;
    WFS_TRY(reserve(m, &p->nodes, &p->node_capacity, p->node_count + 1, sizeof(node)));
    p->nodes[p->node_count] = node;
    return append(m, &m->stack, WFS_PY_NODE(p->node_count++));
}

static int take(machine *m, size_t length, const char **bytes)
{
    return wfs_pickle_take(m->input, length, bytes, m->error);
}

static int take_number(machine *m, size_t size, uint64_t *number)
{
    const char *bytes;
    WFS_TRY(take(m, size, &bytes));
    *number = wfs_number_at(bytes, size, false);
    return 0;
}

/* Fails unless COUNT values lie above the newest mark. */
static int require(const machine *m, size_t count)
{
    size_t floor = m->marks.count ? m->marks.at[m->marks.count - 1] : 0;
    if (m->stack.count < floor + count)
        return fail_damaged(m, "the stack is empty");
    return 0;
}

static wfs_value top(const machine *m)
{
    assert(m->stack.count > 0);
    return m->stack.at[m->stack.count - 1];
}

/* Removes the newest mark, and says how many values lie above it. */
static int pop_mark(machine *m, size_t *count)
{
    if (!m->marks.count)
        return fail_damaged(m, "there is no mark");
    *count = m->stack.count - m->marks.at[--m->marks.count];
    return 0;
}

/* Makes sure of COUNT values, and turns MARKED into their number. */
static int find_operands(machine *m, size_t *count)
{
    if (*count == MARKED)
        return pop_mark(m, count);
    return require(m, *count);
}

static int push_opaque(machine *m, uint64_t skipped)
{
    WFS_TRY(wfs_pickle_pass(m->input, skipped, NULL, m->error));
    return push_node(m, (wfs_pickle_node){WFS_PY_OPAQUE});
}

/* A little-endian integer in two's complement, or an unsigned one. */
static int push_integer(machine *m, uint64_t size, bool is_signed)
{
    const char *bytes;
    if (size > sizeof(int64_t))
        return push_opaque(m, size);
    WFS_TRY(take(m, size, &bytes));
    uint64_t bits = wfs_number_at(bytes, size, false);
    if (is_signed && size && size < sizeof(bits) && bits >> (size * 8 - 1))
        bits |= UINT64_MAX << (size * 8);
    if (bits < INT32_MAX)
        return append(m, &m->stack, WFS_PY_SMALL(bits));
    return push_node(m, (wfs_pickle_node){WFS_PY_INT, .integer = (int64_t)bits});
}

static int push_long(machine *m, size_t field)
{
    uint64_t size;
    WFS_TRY(take_number(m, field, &size));
    return push_integer(m, size, true);
}

static int push_float(machine *m)
{
    const char *bytes;
    WFS_TRY(take(m, sizeof(double), &bytes));
    uint64_t bits = wfs_number_at(bytes, sizeof(double), true);
    return push_node(m, (wfs_pickle_node){WFS_PY_FLOAT, .integer = (int64_t)bits});
}

/* Points ROOM at LENGTH more bytes of the text. */
static int extend_text(machine *m, uint64_t length, char **room)
{
    wfs_pickle *p = m->pickle;
    WFS_TRY(reserve(m, &p->text, &p->text_capacity, p->text_length + length, 1));
    *room = p->text + p->text_length;
    p->text_length += length;
    return 0;
}

static int add_text(machine *m, const void *bytes, size_t length)
{
    char *room;
    WFS_TRY(extend_text(m, length, &room));
    memcpy(room, bytes, length);
    return 0;
}

/* Protocol 2 has no bytes, and writes them as a string that this function is called on. */
static bool follows_encode(const machine *m)
{
    return m->stack.count > 0 && wfs_py_kind(m->pickle, top(m)) == WFS_PY_GLOBAL &&
           wfs_slice_is(wfs_py_name(m->pickle, top(m)), "encode");
}

/* FIELD is the size of the length that comes first. A string longer than KEPT becomes a blob. */
static int push_string(machine *m, size_t field, uint64_t kept)
{
    uint64_t length;
    WFS_TRY(take_number(m, field, &length));
    WFS_TRY(wfs_pickle_require(m->input, length, m->error));
    WFS_TRY(add_text(m, &m->input->at, sizeof(m->input->at)));
    wfs_pickle_node node = {WFS_PY_BLOB, .string.offset = (uint32_t)m->pickle->text_length};
    char *room = NULL;
    if (length > kept || (kept == TEXT && length > MAX_KEPT_BYTES && follows_encode(m))) {
        WFS_TRY(add_text(m, &length, sizeof(length)));
    } else {
        WFS_TRY(extend_text(m, length, &room));
        node.kind = WFS_PY_STRING;
        node.string.length = (uint32_t)length;
    }
    WFS_TRY(wfs_pickle_pass(m->input, length, room, m->error));
    return push_node(m, node);
}

static int push_line(machine *m)
{
    WFS_TRY(add_text(m, &m->input->at, sizeof(m->input->at)));
    wfs_pickle_node node = {WFS_PY_STRING, .string.offset = (uint32_t)m->pickle->text_length};
    for (const char *next;; node.string.length++) {
        WFS_TRY(take(m, 1, &next));
        if (*next == '\n')
            return push_node(m, node);
        WFS_TRY(add_text(m, next, 1));
    }
}

/* Replaces the top COUNT values with a node whose parts are the first KEPT of them. */
static int push_compound(machine *m, wfs_kind kind, size_t count, size_t kept)
{
    wfs_words *cells = &m->pickle->cells;
    WFS_TRY(require(m, count));
    wfs_pickle_node node = {kind, .parts = (uint32_t)cells->count};
    m->stack.count -= count;
    for (size_t i = 0; i < kept; i++)
        WFS_TRY(append(m, cells, m->stack.at[m->stack.count + i]));
    /* The cell for the state that BUILD may give it. */
    if (kind == WFS_PY_OBJECT) {
        assert(kept == WFS_PY_STATE);
        WFS_TRY(append(m, cells, PY_NONE));
    }
    return push_node(m, node);
}

/* Moves the top COUNT values into a batch at the end of NODE's items. */
static int move_batch(machine *m, wfs_pickle_node *node, size_t count, bool pairs)
{
    wfs_words *cells = &m->pickle->cells;
    if (pairs && count % 2)
        return fail_damaged(m, "a key has no value");
    if (!count)
        return 0;
    size_t size = WFS_BATCH_VALUES + count;
    WFS_TRY(reserve(m, &cells->at, &cells->capacity, cells->count + size, sizeof(wfs_value)));
    uint32_t batch = (uint32_t)cells->count;
    cells->count += size;
    m->stack.count -= count;
    cells->at[batch + WFS_BATCH_NEXT] = 0;
    cells->at[batch + WFS_BATCH_SIZE] = (uint32_t)(count << 1 | pairs);
    memcpy(&cells->at[batch + WFS_BATCH_VALUES], &m->stack.at[m->stack.count],
           count * sizeof(wfs_value));
    if (node->batches.first)
        cells->at[node->batches.last + WFS_BATCH_NEXT] = batch;
    else
        node->batches.first = batch;
    node->batches.last = batch;
    return 0;
}

static int push_container(machine *m, wfs_kind kind, size_t count)
{
    wfs_pickle_node node = {kind};
    WFS_TRY(find_operands(m, &count));
    WFS_TRY(move_batch(m, &node, count, kind == WFS_PY_DICT));
    return push_node(m, node);
}

static int add_items(machine *m, size_t count, bool pairs)
{
    if (count == MARKED)
        WFS_TRY(pop_mark(m, &count));
    WFS_TRY(require(m, count + 1));
    wfs_value target = m->stack.at[m->stack.count - count - 1];
    wfs_kind kind = wfs_py_kind(m->pickle, target);
    if (kind != WFS_PY_OBJECT && kind != (pairs ? WFS_PY_DICT : WFS_PY_SEQUENCE))
        return fail_damaged(m, "items are added to something that holds none");
    return move_batch(m, wfs_py_node(m->pickle, target), count, pairs);
}

static int discard(machine *m, size_t count)
{
    WFS_TRY(find_operands(m, &count));
    m->stack.count -= count;
    return 0;
}

static int pop(machine *m)
{
    bool at_mark = m->marks.count && m->marks.at[m->marks.count - 1] == m->stack.count;
    return discard(m, at_mark ? MARKED : 1);
}

static int set_state(machine *m)
{
    WFS_TRY(require(m, 2));
    wfs_value state = m->stack.at[--m->stack.count];
    const wfs_pickle_node *node = wfs_py_node(m->pickle, top(m));
    if (node && node->kind == WFS_PY_OBJECT)
        m->pickle->cells.at[node->parts + WFS_PY_STATE] = state;
    return 0;
}

static int push_global(machine *m)
{
    WFS_TRY(push_line(m));
    WFS_TRY(push_line(m));
    return push_compound(m, WFS_PY_GLOBAL, 2, 2);
}

/* An instance of one of Python 2's old-style classes: a mark, the class, its arguments. */
static int push_old_instance(machine *m)
{
    size_t count;
    WFS_TRY(pop_mark(m, &count));
    if (!count)
        return fail_damaged(m, "an instance has no class");
    WFS_TRY(push_container(m, WFS_PY_SEQUENCE, count - 1));
    return push_compound(m, WFS_PY_OBJECT, 2, 2);
}

/* A FIELD of 0 takes the next free slot. */
static int remember(machine *m, size_t field)
{
    uint64_t slot = m->memoized;
    if (field)
        WFS_TRY(take_number(m, field, &slot));
    WFS_TRY(require(m, 1));
    if (slot > m->input->at - m->start + SPARE_SLOTS)
        return fail_damaged(m, "it numbers a value past the limit for a pickle of its size");
    WFS_TRY(reserve(m, &m->memo.at, &m->memo.capacity, slot + 1, sizeof(wfs_value)));
    while (m->memo.count <= slot)
        m->memo.at[m->memo.count++] = UNSET;
    m->memoized += m->memo.at[slot] == UNSET;
    m->memo.at[slot] = top(m);
    return 0;
}

static int recall(machine *m, size_t field)
{
    uint64_t slot;
    WFS_TRY(take_number(m, field, &slot));
    if (slot >= m->memo.count || m->memo.at[slot] == UNSET)
        return fail_damaged(m, "it recalls a value that was never stored");
    return append(m, &m->stack, m->memo.at[slot]);
}

static int duplicate(machine *m)
{
    WFS_TRY(require(m, 1));
    return append(m, &m->stack, top(m));
}

static int check_protocol(machine *m)
{
    uint64_t protocol;
    WFS_TRY(take_number(m, 1, &protocol));
    m->has_protocol = true;
    if (protocol > NEWEST_PROTOCOL)
        return fail(m, "pickle protocol %ju is unsupported", (uintmax_t)protocol);
    return 0;
}

/* Python 2 writes an int past 32 bits as a line of digits, in every protocol. */
static int push_decimal(machine *m)
{
    WFS_TRY(push_line(m));
    wfs_pickle_node *node = &m->pickle->nodes[m->pickle->node_count - 1];
    char digits[24] = "";
    char *end;
    memcpy(digits, m->pickle->text + node->string.offset,
           wfs_min(node->string.length, sizeof(digits) - 2));
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    *node = (wfs_pickle_node){errno || *end ? WFS_PY_OPAQUE : WFS_PY_INT, .integer = integer};
    return 0;
}

static int fail_unknown(const machine *m, uint8_t opcode)
{
    /* Instructions that only protocols 0 and 1 use. */
    static const char in_text[] = "FLPSVgip";
    if (!m->has_protocol && memchr(in_text, opcode, sizeof(in_text) - 1))
        return fail(m, WFS_UNREAD_OLD_PICKLE);
    return fail_damaged(m, "an instruction is not one of protocols 2 to 5");
}

static int step(machine *m, uint8_t opcode)
{
    const char *ignored;
    switch (opcode) {
    case WFS_PICKLE_PROTO:
        return check_protocol(m);
    case WFS_PICKLE_FRAME:
        return take(m, 8, &ignored);
    case WFS_PICKLE_MARK:
        return append(m, &m->marks, (uint32_t)m->stack.count);
    case WFS_PICKLE_POP:
        return pop(m);
    case WFS_PICKLE_POP_MARK:
        return discard(m, MARKED);
    case WFS_PICKLE_DUP:
        return duplicate(m);
    case WFS_PICKLE_NONE:
        return append(m, &m->stack, PY_NONE);
    case WFS_PICKLE_NEWTRUE:
        return append(m, &m->stack, PY_TRUE);
    case WFS_PICKLE_NEWFALSE:
        return append(m, &m->stack, PY_FALSE);
    case WFS_PICKLE_INT:
        return push_decimal(m);
    case WFS_PICKLE_BININT1:
        return push_integer(m, 1, false);
    case WFS_PICKLE_BININT2:
        return push_integer(m, 2, false);
    case WFS_PICKLE_BININT:
        return push_integer(m, 4, true);
    case WFS_PICKLE_LONG1:
        return push_long(m, 1);
    case WFS_PICKLE_LONG4:
        return push_long(m, 4);
    case WFS_PICKLE_BINFLOAT:
        return push_float(m);
    case WFS_PICKLE_SHORT_BINSTRING:
    case WFS_PICKLE_SHORT_BINBYTES:
    case WFS_PICKLE_SHORT_BINUNICODE:
        return push_string(m, 1, TEXT);
    case WFS_PICKLE_BINSTRING:
        return push_string(m, 4, MAX_KEPT_OLD_STRING);
    case WFS_PICKLE_BINUNICODE:
        return push_string(m, 4, TEXT);
    case WFS_PICKLE_BINUNICODE8:
        return push_string(m, 8, TEXT);
    case WFS_PICKLE_BINBYTES:
        return push_string(m, 4, MAX_KEPT_BYTES);
    case WFS_PICKLE_BINBYTES8:
    case WFS_PICKLE_BYTEARRAY8:
        return push_string(m, 8, MAX_KEPT_BYTES);
    case WFS_PICKLE_EMPTY_TUPLE:
    case WFS_PICKLE_EMPTY_LIST:
    case WFS_PICKLE_EMPTY_SET:
        return push_container(m, WFS_PY_SEQUENCE, 0);
    case WFS_PICKLE_TUPLE1:
    case WFS_PICKLE_TUPLE2:
    case WFS_PICKLE_TUPLE3:
        return push_container(m, WFS_PY_SEQUENCE, 1U + opcode - WFS_PICKLE_TUPLE1);
    case WFS_PICKLE_TUPLE:
    case WFS_PICKLE_LIST:
    case WFS_PICKLE_FROZENSET:
        return push_container(m, WFS_PY_SEQUENCE, MARKED);
    case WFS_PICKLE_EMPTY_DICT:
        return push_container(m, WFS_PY_DICT, 0);
    case WFS_PICKLE_DICT:
        return push_container(m, WFS_PY_DICT, MARKED);
    case WFS_PICKLE_APPEND:
        return add_items(m, 1, false);
    case WFS_PICKLE_APPENDS:
    case WFS_PICKLE_ADDITEMS:
        return add_items(m, MARKED, false);
    case WFS_PICKLE_SETITEM:
        return add_items(m, 2, true);
    case WFS_PICKLE_SETITEMS:
        return add_items(m, MARKED, true);
    case WFS_PICKLE_GLOBAL:
        return push_global(m);
    case WFS_PICKLE_STACK_GLOBAL:
        return push_compound(m, WFS_PY_GLOBAL, 2, 2);
    case WFS_PICKLE_REDUCE:
    case WFS_PICKLE_NEWOBJ:
        return push_compound(m, WFS_PY_OBJECT, 2, 2);
    case WFS_PICKLE_NEWOBJ_EX:
        return push_compound(m, WFS_PY_OBJECT, 3, 2);
    case WFS_PICKLE_OBJ:
        return push_old_instance(m);
    case WFS_PICKLE_BUILD:
        return set_state(m);
    case WFS_PICKLE_BINPERSID:
        return push_compound(m, WFS_PY_PERSISTENT, 1, 1);
    case WFS_PICKLE_MEMOIZE:
        return remember(m, 0);
    case WFS_PICKLE_BINPUT:
        return remember(m, 1);
    case WFS_PICKLE_LONG_BINPUT:
        return remember(m, 4);
    case WFS_PICKLE_BINGET:
        return recall(m, 1);
    case WFS_PICKLE_LONG_BINGET:
        return recall(m, 4);
    case WFS_PICKLE_EXT1:
    case WFS_PICKLE_EXT2:
    case WFS_PICKLE_EXT4:
        return push_opaque(m, 1U << (opcode - WFS_PICKLE_EXT1));
    case WFS_PICKLE_NEXT_BUFFER:
        return push_opaque(m, 0);
    case WFS_PICKLE_READONLY_BUFFER:
        return require(m, 1);
    default:
        return fail_unknown(m, opcode);
    }
}

/* None, False and True are the first nodes, and cell 0 is nobody's, so that it can end a list. */
static int prepare(machine *m)
{
    WFS_TRY(push_node(m, (wfs_pickle_node){WFS_PY_NONE}));
    WFS_TRY(push_node(m, (wfs_pickle_node){WFS_PY_BOOL, .integer = 0}));
    WFS_TRY(push_node(m, (wfs_pickle_node){WFS_PY_BOOL, .integer = 1}));
    m->stack.count = 0;
    return append(m, &m->pickle->cells, 0);
}

int wfs_pickle_load(wfs_pickle *pickle, wfs_pickle_input *input, wfs_error *error)
{
    _Static_assert(MAX_MEMORY * ROOMY <= UINT32_MAX, "offsets into the text have 32 bits");
    wfs_pickle_clear(pickle);
    WFS_AUTO(machine) m = {pickle, input, input->at, input->is_roomy ? ROOMY : 1, .error = error};
    WFS_TRY(prepare(&m));
    while (input->instructions++ < MAX_INSTRUCTIONS * m.allowance) {
        const char *opcode;
        WFS_TRY(take(&m, 1, &opcode));
        if (*opcode == WFS_PICKLE_STOP) {
            WFS_TRY(require(&m, 1));
            pickle->root = top(&m);
            return 0;
        }
        WFS_TRY(step(&m, (uint8_t)*opcode));
    }
    return fail(&m, "the pickle has more instructions than the limit of %ju",
                (uintmax_t)(MAX_INSTRUCTIONS * m.allowance));
}
