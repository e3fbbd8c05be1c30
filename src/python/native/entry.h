/* The inside of _native.Entry, for the functions that take many at once. */
#pragma once

#include "native.h"

typedef enum wfs_entry_part {
    WFS_PART_WHOLE,
    WFS_PART_SLICE, /* its shape and its size are those of the slice */
    WFS_PART_UNCUT, /* the whole, from which a slice of several ranges is still to be taken */
} wfs_entry_part;

typedef struct wfs_entry {
    PyObject ob_base;
    PyObject *owner; /* the checkpoint's capsule, which owns the tensor */
    const wfs_tensor *tensor;
    uint64_t number;
    uint64_t size;
    uint64_t skipped; /* bytes of the tensor before the slice */
    wfs_entry_part part;
    struct wfs_entry_slice {
        unsigned dimension;
        uint64_t start;
        uint64_t stop;
    } slice;
} wfs_entry;

/* The ranges of a tensor that make up a slice. */
typedef struct wfs_rows {
    uint64_t count;
    uint64_t pitch;
    uint64_t offset; /* of the first */
    uint64_t length;
} wfs_rows;

extern PyTypeObject *wfs_py_entry_type;

bool wfs_py_entry_init(PyObject *module);
PyObject *wfs_entry_new(PyObject *owner, const wfs_tensor *tensor, size_t number);
/* Borrows an item of LIST; NULL, with an exception, if that is no entry. */
const wfs_entry *wfs_entry_at(PyObject *list, Py_ssize_t index);

/* These two are for an entry that has a slice. */
wfs_rows wfs_entry_rows(const wfs_entry *entry);
/* What those rows are once they lie side by side. */
PyObject *wfs_entry_gathered(const wfs_entry *entry);

static inline uint64_t wfs_entry_offset(const wfs_entry *entry)
{
    return entry->tensor->layout_offset + entry->skipped;
}

static inline uint64_t wfs_entry_extent(const wfs_entry *entry, size_t dimension)
{
    bool is_cut = entry->part == WFS_PART_SLICE && dimension == entry->slice.dimension;
    return is_cut ? entry->slice.stop - entry->slice.start : entry->tensor->shape[dimension];
}
