/* A pickle as data. Nothing in it is imported or called: a call becomes a node that records the
 * callable and its arguments, and takes whatever state and items the pickle then gives it.
 *
 * The nodes form a graph, which may have cycles. A pickle owns its strings, except long runs of
 * bytes, such as an array's, of which it knows only the place. */
#pragma once

#include "base/error.h"
#include "base/size.h"
#include "base/slice.h"

/* A small integer or the number of a node. 0 is None, which is also what a missing item reads as.
 */
typedef uint32_t wfs_value;

/* The lowest bit tells the two apart. */
#define WFS_PY_NODE(number) ((wfs_value)((number) << 1))
#define WFS_PY_SMALL(integer) ((wfs_value)((integer) << 1 | 1))

typedef enum wfs_kind {
    WFS_PY_NONE,
    WFS_PY_BOOL,
    WFS_PY_INT,
    WFS_PY_FLOAT,
    WFS_PY_STRING,   /* or bytes */
    WFS_PY_BLOB,     /* bytes that were passed over */
    WFS_PY_OPAQUE,   /* an integer past 64 bits, or an out-of-band buffer */
    WFS_PY_SEQUENCE, /* a tuple, a list or a set */
    WFS_PY_DICT,
    WFS_PY_GLOBAL,     /* parts: module, name */
    WFS_PY_PERSISTENT, /* parts: id */
    WFS_PY_OBJECT,     /* parts: callable, arguments, state */
} wfs_kind;

enum {
    WFS_PY_CALLABLE,
    WFS_PY_ARGUMENTS,
    WFS_PY_STATE
};

/* The cells of a batch: the items that one instruction added to a container. */
enum {
    WFS_BATCH_NEXT, /* the first cell of the next batch, or 0 */
    WFS_BATCH_SIZE, /* twice the count of values, plus 1 if they are keys and values in turn */
    WFS_BATCH_VALUES
};

typedef struct wfs_pickle_node {
    uint8_t kind;
    uint8_t marks;  /* for whoever walks the graph; starts as 0 */
    bool is_served; /* for the same: its data has become a tensor, or has been accounted for */
    uint32_t parts; /* in `cells` */
    union {
        int64_t integer;
        double real;
        /* In `text`, after its place in the input. A blob has only its length there. */
        struct {
            uint32_t offset;
            uint32_t length;
        } string;
        /* A list of batches in `cells`. */
        struct {
            uint32_t first;
            uint32_t last;
        } batches;
    };
} wfs_pickle_node;

typedef struct wfs_words {
    uint32_t *at;
    size_t count;
    size_t capacity;
} wfs_words;

/* Zero is an empty pickle. */
typedef struct wfs_pickle {
    char *text;
    size_t text_length;
    size_t text_capacity;
    wfs_pickle_node *nodes;
    size_t node_count;
    size_t node_capacity;
    wfs_words cells;
    wfs_value root;
} wfs_pickle;

void wfs_pickle_clear(wfs_pickle *pickle);

static inline bool wfs_py_is_small(wfs_value value)
{
    return value & 1;
}

/* NULL for a small integer. */
wfs_pickle_node *wfs_py_node(const wfs_pickle *pickle, wfs_value value);
wfs_kind wfs_py_kind(const wfs_pickle *pickle, wfs_value value);
/* Each is false, empty or None for a value of another kind. */
bool wfs_py_integer(const wfs_pickle *pickle, wfs_value value, int64_t *integer);
bool wfs_py_is_true(const wfs_pickle *pickle, wfs_value value);
wfs_slice wfs_py_string(const wfs_pickle *pickle, wfs_value value);
wfs_value wfs_py_part(const wfs_pickle *pickle, wfs_value value, wfs_kind kind, size_t part);

/* Where the bytes of a string or a blob lie in the input. */
bool wfs_py_place(const wfs_pickle *pickle, wfs_value value, uint64_t *offset, uint64_t *length);
/* The module and the name of a global, or of the one that an object was made by. */
wfs_slice wfs_py_module(const wfs_pickle *pickle, wfs_value value);
wfs_slice wfs_py_name(const wfs_pickle *pickle, wfs_value value);
/* Unpacks the arguments of an object, as wfs_py_unpack does. */
size_t wfs_py_arguments(const wfs_pickle *pickle, wfs_value object, wfs_value *items, size_t room);
/* What BUILD has given an object. */
wfs_value wfs_py_state(const wfs_pickle *pickle, wfs_value object);
/* The value of KEY in a dict, or in an object's state. Only the first few keys are looked at. */
wfs_value wfs_py_member(const wfs_pickle *pickle, wfs_value holder, const char *key);
/* False unless it is an integer and not negative. */
bool wfs_py_count(const wfs_pickle *pickle, wfs_value value, uint64_t *count);
/* The length of a tuple or a torch.Size of counts, ROOM + 1 if it is longer, or -1 if it is none.
 */
int wfs_py_counts(const wfs_pickle *pickle, wfs_value tuple, uint64_t *counts, int room);

/* Steps through the items of a sequence, a dict or an object. */
typedef struct wfs_py_items {
    const wfs_pickle *pickle;
    uint32_t batch;
    uint32_t at;
    bool keyed; /* the present item has a key */
    wfs_value key;
    wfs_value value;
} wfs_py_items;

wfs_py_items wfs_py_iterate(const wfs_pickle *pickle, wfs_value container);
bool wfs_py_next(wfs_py_items *items);
/* Copies at most ROOM items of a sequence, fills up with None, and returns how many it copied. */
size_t wfs_py_unpack(const wfs_pickle *pickle, wfs_value sequence, wfs_value *items, size_t room);
