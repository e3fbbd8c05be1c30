/* Entry: a tensor of a checkpoint, or a slice of one.
 *
 * It is one small allocation, and works out what it is asked for, so that listing 40,000 tensors
 * takes a millisecond. */
#include "entry.h"

PyTypeObject *wfs_py_entry_type;

static void destroy(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    Py_DecRef(((wfs_entry *)self)->owner);
    PyObject_Free(self);
    Py_DecRef(type);
}

PyObject *wfs_entry_new(PyObject *owner, const wfs_tensor *tensor, size_t number)
{
    wfs_entry *self = PyObject_New(wfs_entry, wfs_py_entry_type);
    if (self)
        *self = (wfs_entry){.ob_base = self->ob_base,
                            .owner = Py_NewRef(owner),
                            .tensor = tensor,
                            .number = number,
                            .size = tensor->size};
    return (PyObject *)self;
}

static wfs_entry *duplicate(const wfs_entry *entry)
{
    wfs_entry *made = (wfs_entry *)wfs_entry_new(entry->owner, entry->tensor, entry->number);
    if (made)
        made->slice = entry->slice;
    return made;
}

wfs_rows wfs_entry_rows(const wfs_entry *entry)
{
    const wfs_tensor *tensor = entry->tensor;
    if (!tensor->size)
        return (wfs_rows){0};
    uint64_t count = 1;
    for (size_t i = 0; i < entry->slice.dimension; i++)
        count *= tensor->shape[i];
    uint64_t step = tensor->size / count / tensor->shape[entry->slice.dimension];
    return (wfs_rows){.count = count,
                      .pitch = tensor->size / count,
                      .offset = entry->slice.start * step,
                      .length = (entry->slice.stop - entry->slice.start) * step};
}

static void take_slice(wfs_entry *entry)
{
    wfs_rows rows = wfs_entry_rows(entry);
    entry->part = WFS_PART_SLICE;
    entry->size = rows.count * rows.length;
    entry->skipped = rows.offset;
}

PyObject *wfs_entry_gathered(const wfs_entry *entry)
{
    wfs_entry *made = duplicate(entry);
    if (made)
        take_slice(made);
    return (PyObject *)made;
}

static PyObject *sliced(PyObject *self, PyObject *arguments)
{
    const wfs_tensor *tensor = ((wfs_entry *)self)->tensor;
    unsigned dimension;
    unsigned long long start;
    unsigned long long stop;
    if (!PyArg_ParseTuple(arguments, "IKK", &dimension, &start, &stop))
        return NULL;
    if (dimension >= tensor->rank || start > stop || stop > tensor->shape[dimension])
        return PyErr_Format(PyExc_ValueError, "sliced: that is not within the tensor");
    wfs_entry *made = duplicate((wfs_entry *)self);
    if (!made)
        return NULL;
    made->slice = (struct wfs_entry_slice){dimension, start, stop};
    made->part = WFS_PART_UNCUT;
    if (wfs_entry_rows(made).count <= 1 || start == stop)
        take_slice(made);
    return (PyObject *)made;
}

static PyObject *get_name(PyObject *self, void *unused)
{
    const wfs_tensor *tensor = ((wfs_entry *)self)->tensor;
    return wfs_py_text(tensor->name, tensor->name_length);
}

static PyObject *get_dtype(PyObject *self, void *unused)
{
    const char *dtype = ((wfs_entry *)self)->tensor->dtype;
    return wfs_py_text(dtype, strlen(dtype));
}

static PyObject *get_shape(PyObject *self, void *unused)
{
    const wfs_entry *entry = (wfs_entry *)self;
    WFS_PY_OWNED shape = PyTuple_New((Py_ssize_t)entry->tensor->rank);
    for (size_t i = 0; shape && i < entry->tensor->rank; i++)
        if (!wfs_py_put(shape, i, PyLong_FromUnsignedLongLong(wfs_entry_extent(entry, i))))
            return NULL;
    return Py_XNewRef(shape);
}

static PyObject *get_offset(PyObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(wfs_entry_offset((wfs_entry *)self));
}

static PyObject *get_cut(PyObject *self, void *unused)
{
    const wfs_entry *entry = (wfs_entry *)self;
    if (entry->part != WFS_PART_UNCUT)
        return Py_NewRef(Py_None);
    return Py_BuildValue("(IKK)", entry->slice.dimension, (unsigned long long)entry->slice.start,
                         (unsigned long long)entry->slice.stop);
}

/* MEMBER is the offset of a uint64_t. */
static PyObject *get_number(PyObject *self, void *member)
{
    return PyLong_FromUnsignedLongLong(*(uint64_t *)((char *)self + (uintptr_t)member));
}

bool wfs_py_entry_init(PyObject *module)
{
    static PyGetSetDef attributes[] = {
        {"number", get_number, .closure = (void *)offsetof(wfs_entry, number)},
        {"size", get_number, .closure = (void *)offsetof(wfs_entry, size)},
        {"skipped", get_number, .closure = (void *)offsetof(wfs_entry, skipped)},
        {"name", get_name},
        {"dtype", get_dtype},
        {"shape", get_shape},
        {"offset", get_offset},
        {"cut", get_cut},
        {0},
    };
    static PyMethodDef methods[] = {{"sliced", sliced, METH_VARARGS}, {0}};
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, destroy}, {Py_tp_getset, attributes}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {.name = "weightfs._native.Entry",
                               .basicsize = sizeof(wfs_entry),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    /* Under `run --share`, a process may import the package under two names. */
    if (!wfs_py_entry_type)
        wfs_py_entry_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return wfs_py_entry_type && PyModule_AddType(module, wfs_py_entry_type) == 0;
}

const wfs_entry *wfs_entry_at(PyObject *list, Py_ssize_t index)
{
    PyObject *item = PyList_GetItem(list, index);
    if (item && Py_TYPE(item) != wfs_py_entry_type)
        item = PyErr_Format(PyExc_TypeError, "a list of entries was expected");
    return (const wfs_entry *)item;
}

PyObject *wfs_py_names(PyObject *module, PyObject *entries)
{
    Py_ssize_t count = PyList_Size(entries);
    WFS_PY_OWNED names = count < 0 ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; names && i < count; i++) {
        const wfs_entry *entry = wfs_entry_at(entries, i);
        if (!entry || !wfs_py_put(names, (size_t)i, get_name((PyObject *)entry, NULL)))
            return NULL;
    }
    return Py_XNewRef(names);
}
