/* Memory that tensors can lie in: our own, a resident copy, or a mapped source file. */
#include "native.h"

#define CAPSULE "weightfs.memory"

/* One of the two is set. */
typedef struct memory {
    wfs_slab *slab;
    wfs_lease *lease;
    bool on_gpu;
} memory;

static int release(memory *self)
{
    wfs_slab_free(self->slab);
    wfs_lease_release(self->lease);
    return 0;
}

static void destroy(PyObject *capsule)
{
    WFS_PY_FREED memory *self = PyCapsule_GetPointer(capsule, CAPSULE);
    /* Releasing GPU memory waits for its kernels, whose callbacks may want the GIL. */
    if (!self->on_gpu || !wfs_py_is_inherited(capsule))
        WFS_UNLOCKED(release(self));
}

/* Takes over MADE, and returns its capsule and its address. */
static PyObject *wrap(memory made)
{
    memory *self = malloc(sizeof(*self));
    PyObject *capsule = self ? wfs_py_capsule(self, CAPSULE, destroy) : NULL;
    if (!capsule) {
        release(&made);
        free(self);
        return PyErr_NoMemory();
    }
    *self = made;
    const void *address = made.slab ? wfs_slab_data(made.slab) : wfs_lease_data(made.lease);
    return Py_BuildValue("NK", capsule, (unsigned long long)(uintptr_t)address);
}

PyObject *wfs_py_allocate(PyObject *module, PyObject *arguments)
{
    const char *device;
    unsigned long long size;
    if (!PyArg_ParseTuple(arguments, "sK", &device, &size))
        return NULL;
    memory made = {.on_gpu = strcmp(device, "cpu") != 0};
    wfs_error error;
    made.slab = WFS_UNLOCKED(wfs_slab_new(device, size, &error));
    return made.slab ? wrap(made) : wfs_py_raise(&error);
}

/* An exception, a KeyboardInterrupt included, stops the work and stays set. */
static int report(void *callback, uint64_t done, uint64_t total)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = NULL;
    if (PyErr_CheckSignals() == 0)
        result = PyObject_CallFunction(callback, "KK", (unsigned long long)done,
                                       (unsigned long long)total);
    Py_DecRef(result);
    PyGILState_Release(state);
    return !result;
}

PyObject *wfs_py_attach(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    const char *device;
    PyObject *callback;
    const char *key = NULL;
    if (!PyArg_ParseTuple(arguments, "O&sO|s", wfs_py_to_checkpoint, &checkpoint, &device,
                          &callback, &key))
        return NULL;
    memory made = {.on_gpu = strcmp(device, "cpu") != 0};
    unsigned flags = made.on_gpu ? 0 : WFS_ATTACH_COPY_ON_WRITE;
    wfs_error error;
    if (key)
        made.lease =
            WFS_UNLOCKED(wfs_claim_copy(checkpoint, key, device, flags, report, callback, &error));
    else
        made.lease = WFS_UNLOCKED(wfs_attach(checkpoint, device, flags, report, callback, &error));
    if (!made.lease)
        return PyErr_Occurred() ? NULL : wfs_py_raise(&error);
    return wrap(made);
}

static int to_lease(PyObject *capsule, void *lease)
{
    const memory *self = PyCapsule_GetPointer(capsule, CAPSULE);
    if (self && !self->lease)
        PyErr_SetString(PyExc_TypeError, "that memory is no resident copy");
    return self && (*(wfs_lease **)lease = self->lease);
}

PyObject *wfs_py_note(PyObject *module, PyObject *capsule)
{
    wfs_lease *lease;
    size_t size;
    if (!to_lease(capsule, &lease))
        return NULL;
    const char *note = wfs_lease_note(lease, &size);
    return Py_BuildValue("y#K", note, (Py_ssize_t)size, (unsigned long long)wfs_lease_size(lease));
}

PyObject *wfs_py_grow(PyObject *module, PyObject *arguments)
{
    wfs_lease *lease;
    unsigned long long size;
    unsigned long long total;
    wfs_error error;
    if (!PyArg_ParseTuple(arguments, "O&KK", to_lease, &lease, &size, &total))
        return NULL;
    if (WFS_UNLOCKED(wfs_lease_grow(lease, size, total, &error)) < 0)
        return wfs_py_raise(&error);
    return PyLong_FromVoidPtr(wfs_lease_data(lease));
}

PyObject *wfs_py_publish(PyObject *module, PyObject *arguments)
{
    wfs_lease *lease;
    const char *note;
    Py_ssize_t size;
    wfs_error error;
    if (!PyArg_ParseTuple(arguments, "O&z#", to_lease, &lease, &note, &size))
        return NULL;
    if (!note)
        wfs_lease_give_up(lease);
    else if (WFS_UNLOCKED(wfs_publish(lease, note, (size_t)size, &error)) < 0)
        return wfs_py_raise(&error);
    return Py_BuildValue("");
}

PyObject *wfs_py_map(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    unsigned long long file;
    if (!PyArg_ParseTuple(arguments, "O&K", wfs_py_to_checkpoint, &checkpoint, &file))
        return NULL;
    wfs_error error;
    memory made = {.slab = WFS_UNLOCKED(wfs_slab_map(checkpoint, file, &error))};
    return made.slab ? wrap(made) : wfs_py_raise(&error);
}
