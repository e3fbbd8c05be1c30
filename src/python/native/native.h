/* weightfs._native: libweightfs as functions on capsules, within Python's stable ABI.
 *
 * It uses the library's public interface alone, and is built without the private headers.
 * A capsule owns what it points to. _native.pyi gives each function's Python signature. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <weightfs/weightfs.h>

#define WFS_PY_ENGINE "weightfs.engine"
#define WFS_PY_CHECKPOINT "weightfs.checkpoint"

static inline void wfs_py_drop(PyObject **object)
{
    Py_DecRef(*object);
}

static inline void wfs_py_free(void *variable)
{
    free(*(void **)variable);
}

/* Variables that own a reference, or memory from malloc, until the end of their scope. */
#define WFS_PY_OWNED __attribute__((cleanup(wfs_py_drop))) PyObject *
#define WFS_PY_FREED __attribute__((cleanup(wfs_py_free)))

static inline void *wfs_py_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

static inline uint64_t wfs_py_round_up(uint64_t value, uint64_t step)
{
    return (value + step - 1) / step * step;
}

/* The value of CALL, which runs without the GIL. */
#define WFS_UNLOCKED(call)                                                                         \
    ({                                                                                             \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        __typeof__(call) value_ = (call);                                                          \
        PyEval_RestoreThread(thread_);                                                             \
        value_;                                                                                    \
    })

/* Raises ERROR as a MemoryError or an OSError, and returns NULL. */
PyObject *wfs_py_raise(const wfs_error *error);
/* A capsule of POINTER that remembers which process made it. */
PyObject *wfs_py_capsule(void *pointer, const char *name, PyCapsule_Destructor destroy);
/* Whether CAPSULE came through a fork, which leaves its threads, locks and GPU behind. */
bool wfs_py_is_inherited(PyObject *capsule);
/* Text that is not UTF-8 keeps its bytes, as a path's do. */
PyObject *wfs_py_text(const char *bytes, size_t length);
/* Takes over ITEM, which may be NULL after a failure. */
bool wfs_py_put(PyObject *tuple, size_t index, PyObject *item);
/* A converter for "O&" that yields a wfs_checkpoint pointer. */
int wfs_py_to_checkpoint(PyObject *capsule, void *checkpoint);

PyObject *wfs_py_engine(PyObject *module, PyObject *arguments);
PyObject *wfs_py_open(PyObject *module, PyObject *arguments);
PyObject *wfs_py_entries(PyObject *module, PyObject *arguments);
PyObject *wfs_py_find(PyObject *module, PyObject *arguments);
PyObject *wfs_py_omissions(PyObject *module, PyObject *arguments);
PyObject *wfs_py_describe(PyObject *module, PyObject *arguments);
PyObject *wfs_py_describe_path(PyObject *module, PyObject *arguments);
PyObject *wfs_py_find_mapped(PyObject *module, PyObject *arguments);
PyObject *wfs_py_origins(PyObject *module, PyObject *arguments);

PyObject *wfs_py_names(PyObject *module, PyObject *entries);
PyObject *wfs_py_pack(PyObject *module, PyObject *arguments);

PyObject *wfs_py_allocate(PyObject *module, PyObject *arguments);
PyObject *wfs_py_attach(PyObject *module, PyObject *arguments);
PyObject *wfs_py_note(PyObject *module, PyObject *capsule);
PyObject *wfs_py_grow(PyObject *module, PyObject *arguments);
PyObject *wfs_py_publish(PyObject *module, PyObject *arguments);
PyObject *wfs_py_map(PyObject *module, PyObject *arguments);

PyObject *wfs_py_start(PyObject *module, PyObject *arguments);
PyObject *wfs_py_wait(PyObject *module, PyObject *arguments);
PyObject *wfs_py_stop(PyObject *module, PyObject *arguments);

PyObject *wfs_py_export(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *wfs_py_exchange(PyObject *module, PyObject *arguments);
