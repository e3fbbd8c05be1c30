/* Engines and checkpoints, and the list of a checkpoint's tensors. */
#include "entry.h"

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

/* Borrows the bytes of each item. False with an exception. */
static bool read_names(PyObject *tuple, wfs_name *names, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char *bytes;
        Py_ssize_t length;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, (Py_ssize_t)i), &bytes, &length) < 0)
            return false;
        names[i] = (wfs_name){bytes, (size_t)length};
    }
    return true;
}

/* WANTED is None, or a tuple of the names to copy. NULL with an exception. */
static wfs_checkpoint *open_checkpoint(wfs_engine *engine, const char *path, PyObject *wanted)
{
    wfs_error error;
    wfs_checkpoint *checkpoint;
    if (wanted == Py_None) {
        checkpoint = WFS_UNLOCKED(wfs_checkpoint_open(engine, path, &error));
    } else {
        Py_ssize_t count = PyTuple_Size(wanted);
        if (count < 0)
            return NULL;
        WFS_PY_FREED wfs_name *names = calloc((size_t)count + 1, sizeof(*names));
        if (!names)
            return (wfs_checkpoint *)PyErr_NoMemory();
        if (!read_names(wanted, names, (size_t)count))
            return NULL;
        checkpoint =
            WFS_UNLOCKED(wfs_checkpoint_open_to_copy(engine, path, names, (size_t)count, &error));
    }
    if (!checkpoint)
        wfs_py_raise(&error);
    return checkpoint;
}

PyObject *wfs_py_open(PyObject *module, PyObject *arguments)
{
    PyObject *held;
    const char *path;
    PyObject *wanted;
    if (!PyArg_ParseTuple(arguments, "OyO", &held, &path, &wanted))
        return NULL;
    wfs_engine *engine = PyCapsule_GetPointer(held, WFS_PY_ENGINE);
    wfs_checkpoint *checkpoint = engine ? open_checkpoint(engine, path, wanted) : NULL;
    if (!checkpoint)
        return NULL;
    WFS_PY_OWNED capsule = wfs_py_capsule(checkpoint, WFS_PY_CHECKPOINT, destroy_checkpoint);
    if (!capsule) {
        wfs_checkpoint_close(checkpoint);
        return NULL;
    }
    return Py_BuildValue("OyN", capsule, wfs_checkpoint_path(checkpoint),
                         PyBool_FromLong(wfs_checkpoint_in_mount(checkpoint)));
}

PyObject *wfs_py_entries(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    PyObject *owner = PyTuple_GetItem(arguments, 0);
    size_t count = wfs_checkpoint_count(checkpoint);
    WFS_PY_OWNED entries = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; entries && i < count; i++) {
        PyObject *entry = wfs_entry_new(owner, wfs_checkpoint_tensor(checkpoint, i), i);
        if (!entry || PyList_SetItem(entries, (Py_ssize_t)i, entry) < 0)
            return NULL;
    }
    return Py_XNewRef(entries);
}

PyObject *wfs_py_find(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    PyObject *name;
    if (!PyArg_ParseTuple(arguments, "O&S", wfs_py_to_checkpoint, &checkpoint, &name))
        return NULL;
    int64_t found =
        wfs_checkpoint_find(checkpoint, PyBytes_AsString(name), (size_t)PyBytes_Size(name));
    if (found < 0)
        return Py_NewRef(Py_None);
    return wfs_entry_new(PyTuple_GetItem(arguments, 0),
                         wfs_checkpoint_tensor(checkpoint, (size_t)found), (size_t)found);
}

PyObject *wfs_py_omissions(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    size_t count = 0;
    while (wfs_checkpoint_omission(checkpoint, count))
        count++;
    WFS_PY_OWNED omissions = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; omissions && i < count; i++)
        if (!wfs_py_put(omissions, i, PyUnicode_FromString(wfs_checkpoint_omission(checkpoint, i))))
            return NULL;
    return Py_XNewRef(omissions);
}

PyObject *wfs_py_describe(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    wfs_error error;
    WFS_PY_FREED char *json = WFS_UNLOCKED(wfs_checkpoint_json(checkpoint, &error));
    return json ? wfs_py_text(json, strlen(json)) : wfs_py_raise(&error);
}

PyObject *wfs_py_describe_path(PyObject *module, PyObject *arguments)
{
    const char *path;
    if (!PyArg_ParseTuple(arguments, "y", &path))
        return NULL;
    wfs_error error;
    WFS_PY_FREED char *json = WFS_UNLOCKED(wfs_path_json(path, &error));
    return json ? wfs_py_text(json, strlen(json)) : wfs_py_raise(&error);
}

static int find_origins(wfs_checkpoint *checkpoint, wfs_tensor_origin *origins, wfs_error *error)
{
    int result = 0;
    for (size_t i = 0; result == 0 && i < wfs_checkpoint_count(checkpoint); i++)
        result = wfs_checkpoint_origin(checkpoint, i, &origins[i], error);
    return result;
}

static PyObject *origin_object(wfs_tensor_origin origin)
{
    if (origin.file == WFS_NO_FILE)
        return Py_NewRef(Py_None);
    return Py_BuildValue("KK", (unsigned long long)origin.file, (unsigned long long)origin.offset);
}

PyObject *wfs_py_origins(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    size_t count = wfs_checkpoint_count(checkpoint);
    WFS_PY_FREED wfs_tensor_origin *found = calloc(count + 1, sizeof(*found));
    if (!found)
        return PyErr_NoMemory();
    wfs_error error;
    if (WFS_UNLOCKED(find_origins(checkpoint, found, &error)) < 0)
        return wfs_py_raise(&error);
    WFS_PY_OWNED origins = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; origins && i < count; i++)
        if (!wfs_py_put(origins, i, origin_object(found[i])))
            return NULL;
    return Py_XNewRef(origins);
}

PyObject *wfs_py_find_mapped(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    unsigned long long address;
    unsigned long long size;
    if (!PyArg_ParseTuple(arguments, "O&KK", wfs_py_to_checkpoint, &checkpoint, &address, &size))
        return NULL;
    uint64_t offset;
    wfs_error error;
    if (WFS_UNLOCKED(wfs_checkpoint_find_mapped(checkpoint, wfs_py_pointer(address), size, &offset,
                                                &error)) < 0)
        return wfs_py_raise(&error);
    return PyLong_FromUnsignedLongLong(offset);
}
