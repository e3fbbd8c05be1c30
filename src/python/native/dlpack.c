/* Tensors as DLPack capsules, from which a framework makes one with a storage of its own. */
#include "python/native/native.h"

/* The structs of the DLPack ABI, before version 1.0 and since. */
typedef struct dl_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t rank;
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
    dl_tensor tensor;
    PyObject *owner;
    void (*release)(struct dl_managed *self);
} dl_managed;

typedef struct dl_versioned {
    uint32_t major;
    uint32_t minor;
    PyObject *owner;
    void (*release)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

#define MANAGED "dltensor"
#define VERSIONED "dltensor_versioned"

typedef struct exported {
    union {
        dl_managed managed;
        dl_versioned versioned;
    };
    int64_t dimensions[]; /* the shape, then the strides */
} exported;

enum {
    OWNER,
    ADDRESS,
    DEVICE_TYPE,
    DEVICE_ID,
    CODE,
    BITS,
    IS_VERSIONED,
    SHAPE,
    ARGUMENT_COUNT
};

/* A framework calls this from any thread, and even after Python has ended. */
static void drop(void *self, PyObject *owner)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DecRef(owner);
        PyGILState_Release(state);
    }
    free(self);
}

static void release_managed(dl_managed *self)
{
    drop(self, self->owner);
}

static void release_versioned(dl_versioned *self)
{
    drop(self, self->owner);
}

/* A framework that takes the tensor over renames the capsule. */
static void destroy(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, MANAGED))
        release_managed(PyCapsule_GetPointer(capsule, MANAGED));
    else if (PyCapsule_IsValid(capsule, VERSIONED))
        release_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

static bool read_shape(dl_tensor *tensor, PyObject *shape)
{
    uint64_t stride = 1;
    for (int32_t i = tensor->rank - 1; i >= 0; i--) {
        if ((tensor->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i))) < 0)
            return false;
        tensor->strides[i] = (int64_t)stride;
        stride *= tensor->shape[i] ? (uint64_t)tensor->shape[i] : 1;
    }
    return true;
}

/* Runs once for every tensor, so it takes its arguments without a format string. */
PyObject *wfs_py_export(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    Py_ssize_t rank = count == ARGUMENT_COUNT ? PyTuple_Size(arguments[SHAPE]) : -1;
    long long numbers[ARGUMENT_COUNT] = {0};
    bool valid = rank >= 0;
    for (int i = ADDRESS; valid && i < SHAPE; i++)
        valid = (numbers[i] = PyLong_AsLongLong(arguments[i])) >= 0;
    if (!valid)
        return PyErr_Format(PyExc_TypeError, "export: wrong arguments");
    WFS_AUTOFREE exported *self = malloc(sizeof(*self) + 2 * (size_t)rank * sizeof(int64_t));
    if (!self)
        return PyErr_NoMemory();
    dl_tensor tensor = {.data = wfs_pointer((uint64_t)numbers[ADDRESS]),
                        .device_type = (int32_t)numbers[DEVICE_TYPE],
                        .device_id = (int32_t)numbers[DEVICE_ID],
                        .rank = (int32_t)rank,
                        .code = (uint8_t)numbers[CODE],
                        .bits = (uint8_t)numbers[BITS],
                        .lanes = 1,
                        .shape = self->dimensions,
                        .strides = self->dimensions + rank};
    if (!read_shape(&tensor, arguments[SHAPE]))
        return PyErr_Format(PyExc_TypeError, "export: wrong shape");
    if (numbers[IS_VERSIONED])
        self->versioned = (dl_versioned){1, 0, arguments[OWNER], release_versioned, 0, tensor};
    else
        self->managed = (dl_managed){tensor, arguments[OWNER], release_managed};
    PyObject *capsule = PyCapsule_New(self, numbers[IS_VERSIONED] ? VERSIONED : MANAGED, destroy);
    if (capsule) {
        Py_IncRef(arguments[OWNER]);
        self = NULL;
    }
    return capsule;
}
