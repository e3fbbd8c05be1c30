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

/* A tensor takes about 32 instructions and 300 bytes of graph. */
#define MAX_INSTRUCTIONS 64000000
#define MAX_MEMORY (512 * WFS_MIB)
/* One that describes a distributed checkpoint takes this many times as much for each. */
#define ROOMY 4
#define NEWEST_PROTOCOL 5
/* The last instruction. */
#define STOP '.'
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

static int push(machine *m, size_t value)
{
    return append(m, &m->stack, (wfs_value)value);
}

static int push_mark(machine *m, size_t unused)
{
    return append(m, &m->marks, (uint32_t)m->stack.count);
}

static int push_node(machine *m, wfs_pickle_node node)
{
    wfs_pickle *p = m->pickle;
    WFS_TRY(reserve(m, &p->nodes, &p->node_capacity, p->node_count + 1, sizeof(node)));
    p->nodes[p->node_count] = node;
    return push(m, WFS_PY_NODE(p->node_count++));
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
static int require(machine *m, size_t count)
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

static int skip(machine *m, size_t length)
{
    return wfs_pickle_pass(m->input, length, NULL, m->error);
}

static int push_opaque(machine *m, size_t skipped)
{
    WFS_TRY(skip(m, skipped));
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
        return push(m, WFS_PY_SMALL(bits));
    return push_node(m, (wfs_pickle_node){WFS_PY_INT, .integer = (int64_t)bits});
}

static int push_unsigned(machine *m, size_t size)
{
    return push_integer(m, size, false);
}

static int push_signed(machine *m, size_t size)
{
    return push_integer(m, size, true);
}

static int push_long(machine *m, size_t field)
{
    uint64_t size;
    WFS_TRY(take_number(m, field, &size));
    return push_integer(m, size, true);
}

static int push_float(machine *m, size_t size)
{
    const char *bytes;
    WFS_TRY(take(m, size, &bytes));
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

static int push_text(machine *m, size_t field)
{
    return push_string(m, field, TEXT);
}

static int push_bytes(machine *m, size_t field)
{
    return push_string(m, field, MAX_KEPT_BYTES);
}

static int push_old_string(machine *m, size_t field)
{
    return push_string(m, field, MAX_KEPT_OLD_STRING);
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

static int push_sequence(machine *m, size_t count)
{
    return push_container(m, WFS_PY_SEQUENCE, count);
}

static int push_dict(machine *m, size_t count)
{
    return push_container(m, WFS_PY_DICT, count);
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

static int add_values(machine *m, size_t count)
{
    return add_items(m, count, false);
}

static int add_pairs(machine *m, size_t count)
{
    return add_items(m, count, true);
}

static int discard(machine *m, size_t count)
{
    WFS_TRY(find_operands(m, &count));
    m->stack.count -= count;
    return 0;
}

static int pop(machine *m, size_t unused)
{
    bool at_mark = m->marks.count && m->marks.at[m->marks.count - 1] == m->stack.count;
    return discard(m, at_mark ? MARKED : 1);
}

static int set_state(machine *m, size_t unused)
{
    WFS_TRY(require(m, 2));
    wfs_value state = m->stack.at[--m->stack.count];
    const wfs_pickle_node *node = wfs_py_node(m->pickle, top(m));
    if (node && node->kind == WFS_PY_OBJECT)
        m->pickle->cells.at[node->parts + WFS_PY_STATE] = state;
    return 0;
}

/* Its module and its name follow as LINES, or else are on the stack. */
static int push_global(machine *m, size_t lines)
{
    for (size_t i = 0; i < lines; i++)
        WFS_TRY(push_line(m));
    return push_compound(m, WFS_PY_GLOBAL, 2, 2);
}

static int push_object(machine *m, size_t count)
{
    return push_compound(m, WFS_PY_OBJECT, count, 2);
}

static int push_persistent(machine *m, size_t count)
{
    return push_compound(m, WFS_PY_PERSISTENT, count, 1);
}

/* An instance of one of Python 2's old-style classes: a mark, the class, its arguments. */
static int push_old_instance(machine *m, size_t unused)
{
    size_t count;
    WFS_TRY(pop_mark(m, &count));
    if (!count)
        return fail_damaged(m, "an instance has no class");
    WFS_TRY(push_sequence(m, count - 1));
    return push_object(m, 2);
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
    return push(m, m->memo.at[slot]);
}

static int duplicate(machine *m, size_t unused)
{
    WFS_TRY(require(m, 1));
    return push(m, top(m));
}

static int check_protocol(machine *m, size_t field)
{
    uint64_t protocol;
    WFS_TRY(take_number(m, field, &protocol));
    m->has_protocol = true;
    if (protocol > NEWEST_PROTOCOL)
        return fail(m, "pickle protocol %ju is unsupported", (uintmax_t)protocol);
    return 0;
}

/* Python 2 writes an int past 32 bits as a line of digits, in every protocol. */
static int push_decimal(machine *m, size_t unused)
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

/* The instructions of protocols 2 to 5, each with its name in Python's pickletools. An operand is
 * mostly the size of the field that follows, or a count of values on the stack. */
static const struct {
    int (*run)(machine *m, size_t operand);
    size_t operand;
} instructions[UINT8_MAX + 1] = {
    [0x80] = {check_protocol, 1}, /* PROTO */
    [0x95] = {skip, 8},           /* FRAME */
    [0x98] = {require, 1},        /* READONLY_BUFFER */

    ['('] = {push_mark},       /* MARK */
    ['0'] = {pop},             /* POP */
    ['1'] = {discard, MARKED}, /* POP_MARK */
    ['2'] = {duplicate},       /* DUP */

    ['N'] = {push, PY_NONE},    /* NONE */
    [0x88] = {push, PY_TRUE},   /* NEWTRUE */
    [0x89] = {push, PY_FALSE},  /* NEWFALSE */
    ['I'] = {push_decimal},     /* INT */
    ['K'] = {push_unsigned, 1}, /* BININT1 */
    ['M'] = {push_unsigned, 2}, /* BININT2 */
    ['J'] = {push_signed, 4},   /* BININT */
    [0x8a] = {push_long, 1},    /* LONG1 */
    [0x8b] = {push_long, 4},    /* LONG4 */
    ['G'] = {push_float, 8},    /* BINFLOAT */
    [0x82] = {push_opaque, 1},  /* EXT1 */
    [0x83] = {push_opaque, 2},  /* EXT2 */
    [0x84] = {push_opaque, 4},  /* EXT4 */
    [0x97] = {push_opaque, 0},  /* NEXT_BUFFER */

    ['U'] = {push_text, 1},       /* SHORT_BINSTRING */
    ['C'] = {push_text, 1},       /* SHORT_BINBYTES */
    [0x8c] = {push_text, 1},      /* SHORT_BINUNICODE */
    ['X'] = {push_text, 4},       /* BINUNICODE */
    [0x8d] = {push_text, 8},      /* BINUNICODE8 */
    ['T'] = {push_old_string, 4}, /* BINSTRING */
    ['B'] = {push_bytes, 4},      /* BINBYTES */
    [0x8e] = {push_bytes, 8},     /* BINBYTES8 */
    [0x96] = {push_bytes, 8},     /* BYTEARRAY8 */

    [')'] = {push_sequence, 0},       /* EMPTY_TUPLE */
    [']'] = {push_sequence, 0},       /* EMPTY_LIST */
    [0x8f] = {push_sequence, 0},      /* EMPTY_SET */
    [0x85] = {push_sequence, 1},      /* TUPLE1 */
    [0x86] = {push_sequence, 2},      /* TUPLE2 */
    [0x87] = {push_sequence, 3},      /* TUPLE3 */
    ['t'] = {push_sequence, MARKED},  /* TUPLE */
    ['l'] = {push_sequence, MARKED},  /* LIST */
    [0x91] = {push_sequence, MARKED}, /* FROZENSET */
    ['}'] = {push_dict, 0},           /* EMPTY_DICT */
    ['d'] = {push_dict, MARKED},      /* DICT */
    ['a'] = {add_values, 1},          /* APPEND */
    ['e'] = {add_values, MARKED},     /* APPENDS */
    [0x90] = {add_values, MARKED},    /* ADDITEMS */
    ['s'] = {add_pairs, 2},           /* SETITEM */
    ['u'] = {add_pairs, MARKED},      /* SETITEMS */

    ['c'] = {push_global, 2},     /* GLOBAL */
    [0x93] = {push_global, 0},    /* STACK_GLOBAL */
    ['R'] = {push_object, 2},     /* REDUCE */
    [0x81] = {push_object, 2},    /* NEWOBJ */
    [0x92] = {push_object, 3},    /* NEWOBJ_EX */
    ['o'] = {push_old_instance},  /* OBJ */
    ['b'] = {set_state},          /* BUILD */
    ['Q'] = {push_persistent, 1}, /* BINPERSID */

    [0x94] = {remember, 0}, /* MEMOIZE */
    ['q'] = {remember, 1},  /* BINPUT */
    ['r'] = {remember, 4},  /* LONG_BINPUT */
    ['h'] = {recall, 1},    /* BINGET */
    ['j'] = {recall, 4},    /* LONG_BINGET */
};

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
        const char *next;
        WFS_TRY(take(&m, 1, &next));
        uint8_t opcode = (uint8_t)*next;
        if (opcode == STOP) {
            WFS_TRY(require(&m, 1));
            pickle->root = top(&m);
            return 0;
        }
        if (!instructions[opcode].run)
            return fail_unknown(&m, opcode);
        WFS_TRY(instructions[opcode].run(&m, instructions[opcode].operand));
    }
    return fail(&m, "the pickle has more instructions than the limit of %ju",
                (uintmax_t)(MAX_INSTRUCTIONS * m.allowance));
}
