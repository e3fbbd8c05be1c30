#include "format/pytorch/pickle.h"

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
/* Longer bytes are an array's, and are passed over. Python 2 has one type for text too. */
#define MAX_KEPT_BYTES 255
#define MAX_KEPT_OLD_STRING 4096
/* Picklers number the memo in order, leaving few gaps; a wild number must not size the table. */
#define SPARE_SLOTS 65536

#define UNSET UINT32_MAX
#define PY_FALSE 2
#define PY_TRUE 4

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
    return append(m, &m->stack, (wfs_value)(p->node_count++ << 1));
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

static int require(const machine *m, size_t count)
{
    size_t floor = m->marks.count ? m->marks.at[m->marks.count - 1] : 0;
    return m->stack.count >= floor + count ? 0 : fail_damaged(m, "the stack is empty");
}

/* Removes the newest mark, and says how many values lie above it. */
static int pop_mark(machine *m, size_t *count)
{
    if (!m->marks.count)
        return fail_damaged(m, "there is no mark");
    *count = m->stack.count - m->marks.at[--m->marks.count];
    return 0;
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
        return append(m, &m->stack, (wfs_value)(bits << 1 | 1));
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
    wfs_value top = m->stack.count ? m->stack.at[m->stack.count - 1] : 0;
    return wfs_py_kind(m->pickle, top) == WFS_PY_GLOBAL &&
           wfs_slice_is(wfs_py_name(m->pickle, top), "encode");
}

#define TEXT UINT64_MAX

/* KEPT is the length up to which it is no blob, or TEXT. */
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
    for (size_t i = 0; i < (kind == WFS_PY_OBJECT ? WFS_PY_STATE + 1 : kept); i++)
        WFS_TRY(append(m, cells, i < kept ? m->stack.at[m->stack.count + i] : 0));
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
    WFS_TRY(reserve(m, &cells->at, &cells->capacity, cells->count + 2 + count, sizeof(wfs_value)));
    uint32_t batch = (uint32_t)cells->count;
    cells->at[batch] = 0;
    cells->at[batch + 1] = (uint32_t)(count << 1 | pairs);
    m->stack.count -= count;
    memcpy(&cells->at[batch + 2], &m->stack.at[m->stack.count], count * sizeof(wfs_value));
    cells->count += 2 + count;
    *(node->batches.first ? &cells->at[node->batches.last] : &node->batches.first) = batch;
    node->batches.last = batch;
    return 0;
}

#define MARKED SIZE_MAX

/* COUNT may be MARKED, in these three. */
static int push_container(machine *m, wfs_kind kind, size_t count)
{
    wfs_pickle_node node = {kind};
    WFS_TRY(count == MARKED ? pop_mark(m, &count) : require(m, count));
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
    WFS_TRY(count == MARKED ? pop_mark(m, &count) : require(m, count));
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
    const wfs_pickle_node *node = wfs_py_node(m->pickle, m->stack.at[m->stack.count - 1]);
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
    m->memo.at[slot] = m->stack.at[m->stack.count - 1];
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
    return append(m, &m->stack, m->stack.at[m->stack.count - 1]);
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
    memcpy(digits, m->pickle->text + node->string.offset, wfs_min(node->string.length, 22));
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    *node = (wfs_pickle_node){errno || *end ? WFS_PY_OPAQUE : WFS_PY_INT, .integer = integer};
    return 0;
}

static int fail_unknown(const machine *m, uint8_t opcode)
{
    static const char in_text[] = "FLPSVgip";
    if (!m->has_protocol && memchr(in_text, opcode, strlen(in_text)))
        return fail(m, WFS_UNREAD_OLD_PICKLE);
    return fail_damaged(m, "an instruction is not one of protocols 2 to 5");
}

static int step(machine *m, uint8_t opcode)
{
    const char *ignored;
    /* clang-format off */
    switch (opcode) {
    case 0x80: return check_protocol(m);                        /* PROTO */
    case 0x95: return take(m, 8, &ignored);                     /* FRAME */
    case '(': return append(m, &m->marks, (uint32_t)m->stack.count);
    case '0': return pop(m);
    case '1': return discard(m, MARKED);                        /* POP_MARK */
    case '2': return duplicate(m);
    case 'N': return append(m, &m->stack, 0);
    case 0x88: return append(m, &m->stack, PY_TRUE);
    case 0x89: return append(m, &m->stack, PY_FALSE);
    case 'I': return push_decimal(m);                           /* INT */
    case 'K': return push_integer(m, 1, false);                 /* BININT1 */
    case 'M': return push_integer(m, 2, false);                 /* BININT2 */
    case 'J': return push_integer(m, 4, true);                  /* BININT */
    case 0x8a: return push_long(m, 1);                          /* LONG1 */
    case 0x8b: return push_long(m, 4);                          /* LONG4 */
    case 'G': return push_float(m);                             /* BINFLOAT */
    case 'U': case 'C': case 0x8c: return push_string(m, 1, TEXT); /* short strings and bytes */
    case 'T': return push_string(m, 4, MAX_KEPT_OLD_STRING);    /* BINSTRING */
    case 'X': return push_string(m, 4, TEXT);                   /* BINUNICODE */
    case 0x8d: return push_string(m, 8, TEXT);
    case 'B': return push_string(m, 4, MAX_KEPT_BYTES);         /* BINBYTES */
    case 0x8e: case 0x96: return push_string(m, 8, MAX_KEPT_BYTES);
    case ')': case ']': case 0x8f: return push_container(m, WFS_PY_SEQUENCE, 0);
    case 0x85: case 0x86: case 0x87: return push_container(m, WFS_PY_SEQUENCE, opcode - 0x84U);
    case 't': case 'l': case 0x91: return push_container(m, WFS_PY_SEQUENCE, MARKED);
    case '}': return push_container(m, WFS_PY_DICT, 0);
    case 'd': return push_container(m, WFS_PY_DICT, MARKED);
    case 'a': return add_items(m, 1, false);                    /* APPEND */
    case 'e': case 0x90: return add_items(m, MARKED, false);    /* APPENDS, ADDITEMS */
    case 's': return add_items(m, 2, true);                     /* SETITEM */
    case 'u': return add_items(m, MARKED, true);                /* SETITEMS */
    case 'c': return push_global(m);
    case 0x93: return push_compound(m, WFS_PY_GLOBAL, 2, 2);    /* STACK_GLOBAL */
    case 'R': case 0x81: return push_compound(m, WFS_PY_OBJECT, 2, 2); /* REDUCE, NEWOBJ */
    case 0x92: return push_compound(m, WFS_PY_OBJECT, 3, 2);    /* NEWOBJ_EX */
    case 'o': return push_old_instance(m);                      /* OBJ */
    case 'b': return set_state(m);                              /* BUILD */
    case 'Q': return push_compound(m, WFS_PY_PERSISTENT, 1, 1); /* BINPERSID */
    case 0x94: return remember(m, 0);                           /* MEMOIZE */
    case 'q': return remember(m, 1);                            /* BINPUT */
    case 'r': return remember(m, 4);
    case 'h': return recall(m, 1);                              /* BINGET */
    case 'j': return recall(m, 4);
    case 0x82: case 0x83: case 0x84: return push_opaque(m, 1U << (opcode - 0x82)); /* EXT */
    case 0x97: return push_opaque(m, 0);                        /* NEXT_BUFFER */
    case 0x98: return require(m, 1);                            /* READONLY_BUFFER */
    default: return fail_unknown(m, opcode);
    }
    /* clang-format on */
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
        if (*opcode == '.') {
            WFS_TRY(require(&m, 1));
            pickle->root = m.stack.at[m.stack.count - 1];
            return 0;
        }
        WFS_TRY(step(&m, (uint8_t)*opcode));
    }
    return fail(&m, "the pickle has more instructions than the limit of %ju",
                (uintmax_t)(MAX_INSTRUCTIONS * m.allowance));
}
