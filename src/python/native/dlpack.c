/* Tensors through DLPack, from which a framework makes one with a storage of its own. */
#include "entry.h"

#include <weightfs/ioctl.h>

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

/* A framework's table of C functions, since DLPack 1.2. */
typedef struct dl_exchange {
    uint32_t major;
    uint32_t minor;
    void *earlier;
    void *allocate;
    void *from_python;
    int (*to_python)(dl_versioned *tensor, void **object); /* takes the tensor over */
} dl_exchange;

#define EXCHANGE "dlpack_exchange_api"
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

/* Gives TENSOR, whose rank is set, a contiguous SHAPE. The result has room for either wrapper. */
static exported *export_new(dl_tensor *tensor, const uint64_t *shape)
{
    exported *self = malloc(sizeof(*self) + 2 * (size_t)tensor->rank * sizeof(int64_t));
    if (!self)
        return (exported *)PyErr_NoMemory();
    tensor->lanes = 1;
    tensor->shape = self->dimensions;
    tensor->strides = self->dimensions + tensor->rank;
    uint64_t stride = 1;
    for (int32_t i = tensor->rank - 1; i >= 0; i--) {
        tensor->shape[i] = (int64_t)shape[i];
        tensor->strides[i] = (int64_t)stride;
        stride *= shape[i] ? shape[i] : 1;
    }
    return self;
}

static dl_versioned versioned(PyObject *owner, dl_tensor tensor)
{
    return (dl_versioned){
        .major = 1, .owner = owner, .release = release_versioned, .tensor = tensor};
}

/* Runs once for every tensor, so it takes its arguments without a format string. */
PyObject *wfs_py_export(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    Py_ssize_t rank = count == ARGUMENT_COUNT ? PyTuple_Size(arguments[SHAPE]) : -1;
    long long numbers[ARGUMENT_COUNT] = {0};
    uint64_t shape[WFS_MAX_RANK];
    bool valid = rank >= 0 && rank <= WFS_MAX_RANK;
    for (int i = ADDRESS; valid && i < SHAPE; i++)
        valid = (numbers[i] = PyLong_AsLongLong(arguments[i])) >= 0;
    for (Py_ssize_t i = 0; valid && i < rank; i++) {
        shape[i] = (uint64_t)PyLong_AsLongLong(PyTuple_GetItem(arguments[SHAPE], i));
        valid = shape[i] <= INT64_MAX;
    }
    if (!valid)
        return PyErr_Format(PyExc_TypeError, "export: wrong arguments");
    dl_tensor tensor = {.data = wfs_py_pointer((uint64_t)numbers[ADDRESS]),
                        .device_type = (int32_t)numbers[DEVICE_TYPE],
                        .device_id = (int32_t)numbers[DEVICE_ID],
                        .rank = (int32_t)rank,
                        .code = (uint8_t)numbers[CODE],
                        .bits = (uint8_t)numbers[BITS]};
    WFS_PY_FREED exported *self = export_new(&tensor, shape);
    if (!self)
        return NULL;
    if (numbers[IS_VERSIONED])
        self->versioned = versioned(arguments[OWNER], tensor);
    else
        self->managed = (dl_managed){tensor, arguments[OWNER], release_managed};
    PyObject *capsule = PyCapsule_New(self, numbers[IS_VERSIONED] ? VERSIONED : MANAGED, destroy);
    if (capsule) {
        Py_IncRef(arguments[OWNER]);
        self = NULL;
    }
    return capsule;
}

/* What a call of `exchange` has in common for its tensors. */
typedef struct maker {
    const dl_exchange *api;
    PyObject *types; /* a dtype's name to a tuple that ends in its code and its bits */
    PyObject *otherwise;
    PyObject *owner;
    uint64_t address;
    dl_tensor like;    /* the device, and the type... */
    const char *dtype; /* ...of the last tensor, with no bits if it is not among the types */
} maker;

static bool look_up_type(maker *m, const char *dtype)
{
    if (m->dtype && strcmp(m->dtype, dtype) == 0)
        return true;
    PyObject *type = PyDict_GetItemString(m->types, dtype);
    PyObject *name;
    m->dtype = dtype;
    m->like.bits = 0;
    return !type || PyArg_ParseTuple(type, "Obb", &name, &m->like.code, &m->like.bits);
}

static PyObject *make(maker *m, const wfs_entry *entry, PyObject *place)
{
    uint64_t at = place ? PyLong_AsUnsignedLongLong(place) : wfs_entry_offset(entry);
    if (PyErr_Occurred() || !look_up_type(m, entry->tensor->dtype))
        return NULL;
    if (!m->like.bits || !entry->size)
        return PyObject_CallFunction(m->otherwise, "OK", entry, (unsigned long long)at);
    uint64_t shape[WFS_MAX_RANK];
    dl_tensor tensor = m->like;
    tensor.data = wfs_py_pointer(m->address + at);
    for (tensor.rank = 0; (size_t)tensor.rank < entry->tensor->rank; tensor.rank++)
        shape[tensor.rank] = wfs_entry_extent(entry, (size_t)tensor.rank);
    exported *self = export_new(&tensor, shape);
    if (!self)
        return NULL;
    self->versioned = versioned(Py_NewRef(m->owner), tensor);
    void *made = NULL;
    return m->api->to_python(&self->versioned, &made) == 0 ? made : NULL;
}

PyObject *wfs_py_exchange(PyObject *module, PyObject *arguments)
{
    maker m = {0};
    PyObject *api;
    PyObject *entries;
    PyObject *places;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OO!(OK)(ii)O!OO", &api, &PyDict_Type, &m.types, &m.owner,
                          &address, &m.like.device_type, &m.like.device_id, &PyList_Type, &entries,
                          &places, &m.otherwise))
        return NULL;
    m.address = address;
    m.api = PyCapsule_IsValid(api, EXCHANGE) ? PyCapsule_GetPointer(api, EXCHANGE) : NULL;
    if (!m.api || m.api->major != 1)
        return Py_NewRef(Py_None);
    Py_ssize_t count = PyList_Size(entries);
    WFS_PY_OWNED tensors = PyList_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        const wfs_entry *entry = wfs_entry_at(entries, i);
        PyObject *place = places == Py_None ? NULL : PyList_GetItem(places, i);
        PyObject *tensor = entry ? make(&m, entry, place) : NULL;
        if (!tensor || PyList_SetItem(tensors, i, tensor) < 0)
            return NULL;
    }
    return Py_XNewRef(tensors);
}
