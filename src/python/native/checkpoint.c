/* Engines and checkpoints, and the list of a checkpoint's tensors. */
#include "python/native/entry.h"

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

/* Borrows the bytes of each item. NULL with an exception. */
static wfs_slice *read_names(PyObject *tuple, size_t *count)
{
    Py_ssize_t length = PyTuple_Size(tuple);
    WFS_AUTOFREE wfs_slice *names = length < 0 ? NULL : calloc((size_t)length + 1, sizeof(*names));
    if (!names && length >= 0)
        PyErr_NoMemory();
    for (*count = 0; names && *count < (size_t)length; ++*count) {
        char *bytes;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, (Py_ssize_t)*count), &bytes, &size) < 0)
            return NULL;
        names[*count] = (wfs_slice){bytes, (size_t)size};
    }
    return WFS_STEAL(names);
}

PyObject *wfs_py_open(PyObject *module, PyObject *arguments)
{
    PyObject *held;
    const char *path;
    PyObject *wanted;
    if (!PyArg_ParseTuple(arguments, "OyO", &held, &path, &wanted))
        return NULL;
    wfs_engine *engine = PyCapsule_GetPointer(held, WFS_PY_ENGINE);
    size_t count = 0;
    WFS_AUTOFREE wfs_slice *names = engine && wanted != Py_None ? read_names(wanted, &count) : NULL;
    if (PyErr_Occurred())
        return NULL;
    wfs_error error;
    wfs_checkpoint *checkpoint =
        WFS_UNLOCKED(names ? wfs_checkpoint_open_for(engine, path, names, count, &error)
                           : wfs_checkpoint_open(engine, path, &error));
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

PyObject *wfs_py_entries(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    if (!PyArg_ParseTuple(arguments, "O&", wfs_py_to_checkpoint, &checkpoint))
        return NULL;
    PyObject *owner = PyTuple_GetItem(arguments, 0);
    size_t count = wfs_checkpoint_count(checkpoint);
    WFS_AUTOPTR(PyObject) entries = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; entries && i < count; i++) {
        PyObject *entry = wfs_entry_new(owner, wfs_checkpoint_tensor(checkpoint, i), i);
        if (!entry || PyList_SetItem(entries, (Py_ssize_t)i, entry) < 0)
            return NULL;
    }
    return WFS_STEAL(entries);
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
    WFS_AUTOPTR(PyObject) omissions = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; omissions && i < count; i++)
        if (!wfs_py_put(omissions, i, PyUnicode_FromString(wfs_checkpoint_omission(checkpoint, i))))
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
    return json ? wfs_py_text(json, strlen(json)) : wfs_py_raise(&error);
}

PyObject *wfs_py_describe_path(PyObject *module, PyObject *arguments)
{
    const char *path;
    if (!PyArg_ParseTuple(arguments, "y", &path))
        return NULL;
    wfs_error error;
    WFS_AUTOFREE char *json = WFS_UNLOCKED(wfs_describe_path(path, &error));
    return json ? wfs_py_text(json, strlen(json)) : wfs_py_raise(&error);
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
        if (!wfs_py_put(origins, i,
                        stored->decoder ? Py_NewRef(Py_None)
                                        : Py_BuildValue("IK", stored->source,
                                                        (unsigned long long)stored->source_offset)))
            return NULL;
    }
    return WFS_STEAL(origins);
}
