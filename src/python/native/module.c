/* The module, its errors, and the calls that concern a whole mount. */
#include "entry.h"

PyObject *wfs_py_raise(const wfs_error *error)
{
    if (error->code == ENOMEM) {
        PyErr_SetString(PyExc_MemoryError, error->message);
        return NULL;
    }
    WFS_PY_OWNED arguments = Py_BuildValue("(is)", error->code, error->message);
    if (arguments)
        PyErr_SetObject(PyExc_OSError, arguments);
    return NULL;
}

PyObject *wfs_py_capsule(void *pointer, const char *name, PyCapsule_Destructor destroy)
{
    PyObject *capsule = PyCapsule_New(pointer, name, destroy);
    if (capsule)
        PyCapsule_SetContext(capsule, wfs_py_pointer((uint64_t)getpid()));
    return capsule;
}

bool wfs_py_is_inherited(PyObject *capsule)
{
    return PyCapsule_GetContext(capsule) != wfs_py_pointer((uint64_t)getpid());
}

PyObject *wfs_py_text(const char *bytes, size_t length)
{
    return PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)length, "surrogateescape");
}

bool wfs_py_put(PyObject *tuple, size_t index, PyObject *item)
{
    return item && PyTuple_SetItem(tuple, (Py_ssize_t)index, item) == 0;
}

static int to_optional_path(PyObject *object, void *path)
{
    *(char **)path = NULL;
    return object == Py_None || PyBytes_AsStringAndSize(object, path, NULL) == 0;
}

static PyObject *status(PyObject *module, PyObject *arguments)
{
    const char *path;
    if (!PyArg_ParseTuple(arguments, "O&", to_optional_path, &path))
        return NULL;
    wfs_error error;
    WFS_PY_FREED char *json = WFS_UNLOCKED(wfs_status_json(path, &error));
    return json ? PyUnicode_FromString(json) : wfs_py_raise(&error);
}

static PyObject *evict(PyObject *module, PyObject *arguments)
{
    const char *path;
    const char *device;
    int all;
    int spare_kept;
    if (!PyArg_ParseTuple(arguments, "O&zpp", to_optional_path, &path, &device, &all, &spare_kept))
        return NULL;
    unsigned flags = (all ? WFS_EVICT_ALL : 0) | (spare_kept ? WFS_EVICT_SPARE_KEPT : 0);
    uint64_t freed = 0;
    wfs_error error;
    if (WFS_UNLOCKED(wfs_evict(path, device, flags, &freed, &error)) < 0)
        return wfs_py_raise(&error);
    return PyLong_FromUnsignedLongLong(freed);
}

static int is_set(void *flag, uint64_t done, uint64_t total)
{
    return *(volatile char *)flag;
}

/* The flag is a bytearray that outlives the thread's calls. Reading it needs no GIL, which a thread
 * that has been left behind could not take while Python ends. */
static PyObject *stop_when(PyObject *module, PyObject *arguments)
{
    PyObject *flag;
    if (!PyArg_ParseTuple(arguments, "Y", &flag))
        return NULL;
    wfs_when_waiting(is_set, PyByteArray_AsString(flag));
    return Py_NewRef(Py_None);
}

static PyObject *list_url(PyObject *module, PyObject *arguments)
{
    const char *url;
    if (!PyArg_ParseTuple(arguments, "y", &url))
        return NULL;
    wfs_error error;
    WFS_PY_FREED char *names = WFS_UNLOCKED(wfs_list_url(url, &error));
    if (!names)
        return wfs_py_raise(&error);
    const char *end = names;
    while (*end)
        end += strlen(end) + 1;
    return wfs_py_text(names, (size_t)(end - names));
}

static PyObject *fetch_small_files(PyObject *module, PyObject *arguments)
{
    const char *url;
    PyObject *flag;
    if (!PyArg_ParseTuple(arguments, "yY", &url, &flag))
        return NULL;
    char *stops = PyByteArray_AsString(flag);
    WFS_PY_FREED char *directory = NULL;
    WFS_PY_FREED char *pinned = NULL;
    wfs_error error;
    int result = WFS_UNLOCKED(
        wfs_fetch(url, WFS_FETCH_SMALL_FILES, is_set, stops, &directory, &pinned, &error));
    return result < 0 ? wfs_py_raise(&error) : Py_BuildValue("yy", directory, pinned);
}

/* A converter from a tuple of bytes to a list that ends with NULL, and which the caller frees. */
static int to_paths(PyObject *tuple, void *list)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return false;
    char **paths = *(char ***)list = calloc((size_t)count + 1, sizeof(*paths));
    if (!paths)
        return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &paths[i], NULL) < 0)
            return false;
    return true;
}

static int stops_prefetching(void *flag, const wfs_prefetch_state *state)
{
    return is_set(flag, state->read, state->size);
}

static PyObject *prefetch(PyObject *module, PyObject *arguments)
{
    WFS_PY_FREED const char **models = NULL;
    WFS_PY_FREED const char **possible = NULL;
    PyObject *flag;
    if (!PyArg_ParseTuple(arguments, "O&O&Y", to_paths, &models, to_paths, &possible, &flag))
        return NULL;
    char *stops = PyByteArray_AsString(flag);
    wfs_error error;
    if (WFS_UNLOCKED(wfs_prefetch(models, possible, stops_prefetching, stops, &error)) < 0)
        return wfs_py_raise(&error);
    return Py_NewRef(Py_None);
}

static const PyMethodDef functions[] = {
    {"allocate", wfs_py_allocate, METH_VARARGS},
    {"attach", wfs_py_attach, METH_VARARGS},
    {"describe", wfs_py_describe, METH_VARARGS},
    {"describe_path", wfs_py_describe_path, METH_VARARGS},
    {"engine", wfs_py_engine, METH_VARARGS},
    {"entries", wfs_py_entries, METH_VARARGS},
    {"evict", evict, METH_VARARGS},
    {"exchange", wfs_py_exchange, METH_VARARGS},
    {"export", (PyCFunction)(void (*)(void))wfs_py_export, METH_FASTCALL},
    {"fetch_small_files", fetch_small_files, METH_VARARGS},
    {"find", wfs_py_find, METH_VARARGS},
    {"find_mapped", wfs_py_find_mapped, METH_VARARGS},
    {"grow", wfs_py_grow, METH_VARARGS},
    {"list_url", list_url, METH_VARARGS},
    {"map", wfs_py_map, METH_VARARGS},
    {"names", wfs_py_names, METH_O},
    {"note", wfs_py_note, METH_O},
    {"omissions", wfs_py_omissions, METH_VARARGS},
    {"open", wfs_py_open, METH_VARARGS},
    {"origins", wfs_py_origins, METH_VARARGS},
    {"pack", wfs_py_pack, METH_VARARGS},
    {"prefetch", prefetch, METH_VARARGS},
    {"publish", wfs_py_publish, METH_VARARGS},
    {"start", wfs_py_start, METH_VARARGS},
    {"status", status, METH_VARARGS},
    {"stop", wfs_py_stop, METH_VARARGS},
    {"stop_when", stop_when, METH_VARARGS},
    {"wait", wfs_py_wait, METH_VARARGS},
    {0},
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "weightfs._native",
                                     .m_methods = (PyMethodDef *)functions};
    WFS_PY_OWNED module = PyModule_Create(&definition);
    if (!module || !wfs_py_entry_init(module) ||
        PyModule_AddStringConstant(module, "VERSION", wfs_version()) < 0)
        return NULL;
    return Py_XNewRef(module);
}
