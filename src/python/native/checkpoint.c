/* Engines and checkpoints, and the list of a checkpoint's tensors. */
#include "python/native/native.h"

static void destroy_engine(PyObject *capsule)
{
    if (!wfs_py_is_inherited(capsule))
        wfs_engine_unref(PyCapsule_GetPointer(capsule, WFS_PY_ENGINE));
}

static void destroy_checkpoint(PyObject *capsule)
{
    if (!wfs_py_is_inherited(capsule))
        wfs_checkpoint_close(PyCapsule_GetPointer(capsule, WFS_PY_CHECKPOINT));
}

int wfs_py_to_checkpoint(PyObject *capsule, void *checkpoint)
{
    return (*(void **)checkpoint = PyCapsule_GetPointer(capsule, WFS_PY_CHECKPOINT)) != NULL;
}

PyObject *wfs_py_engine(PyObject *module, PyObject *arguments)
{
    const char *options;
    if (!PyArg_ParseTuple(arguments, "s", &options))
        return NULL;
    wfs_error error;
    wfs_engine *engine = wfs_engine_new(options, &error);
    if (!engine)
        return wfs_py_raise(&error);
    PyObject *capsule = wfs_py_capsule(engine, WFS_PY_ENGINE, destroy_engine);
    if (!capsule)
        wfs_engine_unref(engine);
    return capsule;
}

PyObject *wfs_py_open(PyObject *module, PyObject *arguments)
{
    PyObject *held;
    const char *path;
    if (!PyArg_ParseTuple(arguments, "Oy", &held, &path))
        return NULL;
    wfs_engine *engine = PyCapsule_GetPointer(held, WFS_PY_ENGINE);
    if (!engine)
        return NULL;
    wfs_error error;
    wfs_checkpoint *checkpoint = WFS_UNLOCKED(wfs_checkpoint_open(engine, path, &error));
    if (!checkpoint)
        return wfs_py_raise(&error);
    WFS_AUTOPTR(PyObject) capsule =
        wfs_py_capsule(checkpoint, WFS_PY_CHECKPOINT, destroy_checkpoint);
    if (!capsule) {
        wfs_checkpoint_close(checkpoint);
        return NULL;
    }
    return Py_BuildValue("OyN", capsule, checkpoint->location.path,
                         PyBool_FromLong(wfs_checkpoint_is_mounted(checkpoint)));
}

/* Takes over ITEM, which may be NULL after a failure. */
static bool put(PyObject *tuple, size_t index, PyObject *item)
{
    return item && PyTuple_SetItem(tuple, (Py_ssize_t)index, item) == 0;
}

static PyObject *new_shape(const wfs_tensor *tensor)
{
    WFS_AUTOPTR(PyObject) shape = PyTuple_New((Py_ssize_t)tensor->rank);
    for (size_t i = 0; shape && i < tensor->rank; i++)
        if (!put(shape, i, PyLong_FromUnsignedLongLong(tensor->shape[i])))
            return NULL;
    return WFS_STEAL(shape);
}

static PyObject *new_string(const char *bytes, size_t length)
{
    return PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)length, "surrogateescape");
}

/* The members of Entry in _checkpoint.py. */
enum {
    NUMBER,
    NAME,
    DTYPE,
    SHAPE,
    SIZE,
    OFFSET,
    SKIPPED,
    CUT,
    MEMBER_COUNT
};

static PyObject *new_entry(PyTypeObject *type, const wfs_tensor *tensor, size_t number)
{
    WFS_AUTOPTR(PyObject) entry = PyType_GenericAlloc(type, MEMBER_COUNT);
    bool made = entry && put(entry, NUMBER, PyLong_FromSize_t(number)) &&
                put(entry, NAME, new_string(tensor->name, tensor->name_length)) &&
                put(entry, DTYPE, new_string(tensor->dtype, strlen(tensor->dtype))) &&
                put(entry, SHAPE, new_shape(tensor)) &&
                put(entry, SIZE, PyLong_FromUnsignedLongLong(tensor->size)) &&
                put(entry, OFFSET, PyLong_FromUnsignedLongLong(tensor->layout_offset)) &&
                put(entry, SKIPPED, PyLong_FromLong(0)) && put(entry, CUT, Py_NewRef(Py_None));
    if (!made)
        return NULL;
    /* It can be in no cycle, and 40,000 more tracked objects would set off a full collection. */
    PyObject_GC_UnTrack(entry);
    return WFS_STEAL(entry);
}

PyObject *wfs_py_entries(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    PyTypeObject *type;
    if (!PyArg_ParseTuple(arguments, "O&O!", wfs_py_to_checkpoint, &checkpoint, &PyType_Type,
                          &type))
        return NULL;
    if (!PyType_IsSubtype(type, &PyTuple_Type))
        return PyErr_Format(PyExc_TypeError, "entries: the type must be a kind of tuple");
    size_t count = wfs_checkpoint_count(checkpoint);
    WFS_AUTOPTR(PyObject) entries = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; entries && i < count; i++)
        if (!put(entries, i, new_entry(type, wfs_checkpoint_tensor(checkpoint, i), i)))
            return NULL;
    return WFS_STEAL(entries);
}

PyObject *wfs_py_omissions(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    size_t count = 0;
    while (wfs_checkpoint_omission(checkpoint, count))
        count++;
    WFS_AUTOPTR(PyObject) omissions = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; omissions && i < count; i++)
        if (!put(omissions, i, PyUnicode_FromString(wfs_checkpoint_omission(checkpoint, i))))
            return NULL;
    return WFS_STEAL(omissions);
}

PyObject *wfs_py_describe(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    wfs_error error;
    WFS_AUTOFREE char *json = WFS_UNLOCKED(wfs_checkpoint_json(checkpoint, &error));
    return json ? new_string(json, strlen(json)) : wfs_py_raise(&error);
}

PyObject *wfs_py_origins(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    wfs_error error;
    const wfs_manifest *manifest = WFS_UNLOCKED(wfs_checkpoint_readable(checkpoint, &error));
    if (!manifest)
        return wfs_py_raise(&error);
    WFS_AUTOPTR(PyObject) origins = PyTuple_New((Py_ssize_t)manifest->tensor_count);
    for (size_t i = 0; origins && i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if (!put(origins, i,
                 stored->decoder ? Py_NewRef(Py_None)
                                 : Py_BuildValue("IK", stored->source,
                                                 (unsigned long long)stored->source_offset)))
            return NULL;
    }
    return WFS_STEAL(origins);
}
