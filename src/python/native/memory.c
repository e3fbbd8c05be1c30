/* Memory that tensors can lie in: our own, a resident copy, or a mapped source file. */
#include "python/native/native.h"

#include <sys/mman.h>

#include "backend/cuda/gpu.h"
#include "lib/lease.h"
#include "os/pages.h"

#define CAPSULE "weightfs.memory"

/* At most one of the four is set. */
typedef struct memory {
    void *pages;
    void *mapping;
    wfs_gpu_block block;
    wfs_lease *lease;
    uint64_t size; /* of the pages or the mapping */
    bool on_gpu;
} memory;

static int release(memory *self)
{
    wfs_pages_free(self->pages, self->size);
    if (self->mapping)
        munmap(self->mapping, self->size);
    wfs_gpu_block_clear(&self->block);
    wfs_lease_release(self->lease);
    return 0;
}

static void destroy(PyObject *capsule)
{
    WFS_AUTOFREE memory *self = PyCapsule_GetPointer(capsule, CAPSULE);
    /* Releasing GPU memory waits for its kernels, whose callbacks may want the GIL. */
    if (!self->on_gpu || !wfs_py_is_inherited(capsule))
        WFS_UNLOCKED(release(self));
}

/* Takes over MADE, and returns its capsule and ADDRESS. */
static PyObject *wrap(memory made, const void *address)
{
    memory *self = malloc(sizeof(*self));
    PyObject *capsule = self ? wfs_py_capsule(self, CAPSULE, destroy) : NULL;
    if (!capsule) {
        release(&made);
        free(self);
        return PyErr_NoMemory();
    }
    *self = made;
    return Py_BuildValue("NK", capsule, (unsigned long long)(uintptr_t)address);
}

static int allocate(memory *self, const char *name, wfs_error *error)
{
    wfs_device device;
    WFS_TRY(wfs_device_parse(name, &device, error));
    self->on_gpu = device.type != WFS_DEVICE_CPU;
    if (!self->size)
        return 0;
    if (self->on_gpu)
        return wfs_gpu_allocate(&device, self->size, &self->block, error);
    return (self->pages = wfs_pages_new(self->size)) ? 0 : wfs_fail_memory(error);
}

PyObject *wfs_py_allocate(PyObject *module, PyObject *arguments)
{
    const char *device;
    unsigned long long size;
    if (!PyArg_ParseTuple(arguments, "sK", &device, &size))
        return NULL;
    memory made = {.size = size};
    wfs_error error;
    if (WFS_UNLOCKED(allocate(&made, device, &error)) < 0)
        return wfs_py_raise(&error);
    return wrap(made, made.on_gpu ? wfs_pointer(made.block.address) : made.pages);
}

/* An exception, a KeyboardInterrupt included, stops the work and stays set. */
static int report(void *callback, uint64_t done, uint64_t total)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyErr_CheckSignals() < 0
                           ? NULL
                           : PyObject_CallFunction(callback, "KK", (unsigned long long)done,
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
    made.lease =
        WFS_UNLOCKED(key ? wfs_claim_copy(checkpoint, key, device, flags, report, callback, &error)
                         : wfs_attach(checkpoint, device, flags, report, callback, &error));
    if (!made.lease)
        return PyErr_Occurred() ? NULL : wfs_py_raise(&error);
    return wrap(made, wfs_lease_data(made.lease));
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
    return Py_BuildValue("y#K", note, (Py_ssize_t)size, (unsigned long long)lease->size);
}

PyObject *wfs_py_grow(PyObject *module, PyObject *arguments)
{
    wfs_lease *lease;
    unsigned long long size;
    unsigned long long total;
    wfs_error error;
    if (!PyArg_ParseTuple(arguments, "O&KK", to_lease, &lease, &size, &total))
        return NULL;
    return WFS_UNLOCKED(wfs_lease_grow(lease, size, total, &error)) < 0
               ? wfs_py_raise(&error)
               : PyLong_FromVoidPtr(wfs_lease_data(lease));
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

/* Copy-on-write, since frameworks have no read-only tensors. */
static int map(memory *self, wfs_checkpoint *checkpoint, size_t index, wfs_error *error)
{
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);
    if (index >= manifest->source_count)
        return wfs_fail(error, EINVAL, "there is no source %zu", index);
    wfs_source *source = manifest->sources[index];
    int fd = wfs_source_hold(source, error);
    WFS_TRY(fd);
    self->size = wfs_source_size(source);
    void *bytes =
        mmap(NULL, self->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    self->mapping = bytes == MAP_FAILED ? NULL : bytes;
    int result = self->mapping
                     ? 0
                     : wfs_fail(error, errno, "%s: cannot be mapped: %m", wfs_source_path(source));
    wfs_source_release(source);
    return result;
}

PyObject *wfs_py_map(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    unsigned source;
    if (!PyArg_ParseTuple(arguments, "O&I", wfs_py_to_checkpoint, &checkpoint, &source))
        return NULL;
    memory made = {0};
    wfs_error error;
    if (WFS_UNLOCKED(map(&made, checkpoint, source, &error)) < 0)
        return wfs_py_raise(&error);
    return wrap(made, made.mapping);
}
