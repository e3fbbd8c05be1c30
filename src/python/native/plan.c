/* Packing tensors into a slab, and the pieces of the checkpoint that fill it. */
#include "entry.h"

typedef struct packing {
    PyObject *entries;
    PyObject *places;
    PyObject *pieces;
    uint64_t size;
    /* Neighbours in the layout that are neighbours in the slab too; it grows until it is flushed.
     */
    struct {
        uint64_t offset;
        uint64_t length;
        uint64_t at;
    } window;
} packing;

static void packing_clear(packing *p)
{
    Py_DecRef(p->entries);
    Py_DecRef(p->places);
    Py_DecRef(p->pieces);
}

/* Takes over ITEM, which may be NULL after a failure. */
static bool append(PyObject *list, PyObject *item)
{
    WFS_PY_OWNED owned = item;
    return owned && PyList_Append(list, owned) == 0;
}

static bool add_piece(packing *p, long long tensor, unsigned long long offset,
                      unsigned long long length, unsigned long long at)
{
    return append(p->pieces, Py_BuildValue("(LKKK)", tensor, offset, length, at));
}

static bool flush(packing *p)
{
    uint64_t length = p->window.length;
    p->window.length = 0;
    return !length || add_piece(p, (long long)WFS_LAYOUT, p->window.offset, length, p->window.at);
}

static bool add_rows(packing *p, const wfs_entry *entry, uint64_t at)
{
    wfs_rows rows = wfs_entry_rows(entry);
    bool added = flush(p);
    for (uint64_t i = 0; added && i < rows.count; i++)
        added = add_piece(p, (long long)entry->number, rows.offset + i * rows.pitch, rows.length,
                          at + i * rows.length);
    return added;
}

static bool add_range(packing *p, const wfs_entry *entry, uint64_t at)
{
    uint64_t offset = wfs_entry_offset(entry);
    if (!p->window.length || offset - at != p->window.offset - p->window.at) {
        if (!flush(p))
            return false;
        p->window.offset = offset;
        p->window.at = at;
    }
    p->window.length = at + entry->size - p->window.at;
    return true;
}

PyObject *wfs_py_pack(PyObject *module, PyObject *arguments)
{
    PyObject *entries;
    Py_ssize_t first;
    unsigned long long limit;
    int cuts_by_rows;
    if (!PyArg_ParseTuple(arguments, "O!nKp", &PyList_Type, &entries, &first, &limit,
                          &cuts_by_rows))
        return NULL;
    __attribute__((cleanup(packing_clear)))
    packing p = {PyList_New(0), PyList_New(0), PyList_New(0)};
    if (!p.entries || !p.places || !p.pieces)
        return NULL;
    for (Py_ssize_t i = first; i < PyList_Size(entries); i++) {
        const wfs_entry *entry = wfs_entry_at(entries, i);
        bool gathers = entry && cuts_by_rows && entry->part == WFS_PART_UNCUT;
        WFS_PY_OWNED placed = gathers ? wfs_entry_gathered(entry) : Py_XNewRef((PyObject *)entry);
        if (!placed)
            return NULL;
        entry = (wfs_entry *)placed;
        uint64_t at = wfs_py_round_up(p.size, WFS_LAYOUT_ALIGNMENT);
        if (at && at + entry->size > limit)
            break;
        if (PyList_Append(p.entries, placed) < 0 ||
            !append(p.places, PyLong_FromUnsignedLongLong(at)) ||
            (entry->size && !(gathers ? add_rows : add_range)(&p, entry, at)))
            return NULL;
        p.size = entry->size ? at + entry->size : p.size;
    }
    if (!flush(&p))
        return NULL;
    return Py_BuildValue("KOOO", (unsigned long long)p.size, p.entries, p.places, p.pieces);
}
