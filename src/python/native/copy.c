/* A copy that runs on a thread of its own, while Python makes the tensors or uses earlier ones.
 *
 * The capsule owns the copy. If the capsule goes while a stalled source holds the thread, the
 * thread inherits the copy, with the references that keep its destinations alive. */
#include "native.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define CAPSULE "weightfs.copy"
#define HUGE_PAGE (2 << 20)
#define NANOSECONDS 1000000000
/* Seconds for which a stop waits. A daemon hears of it within one; after that the source stalls. */
#define MAX_STOPPING 1.25

typedef struct copy {
    PyObject *held; /* the checkpoint's capsule and the destinations' owners */
    wfs_checkpoint *checkpoint;
    wfs_piece *pieces;
    size_t count;
    bool to_gpu;
    atomic_bool stopped;
    _Atomic uint64_t done;
    pthread_mutex_t lock; /* guards the two flags; the result is fixed once it is not running */
    pthread_cond_t ended;
    bool running;
    bool is_orphan; /* its capsule has gone, so the thread frees it */
    int result;
    wfs_error error;
} copy;

static int note_progress(void *context, uint64_t done, uint64_t total)
{
    copy *self = context;
    self->done = done;
    return self->stopped;
}

/* A framework's fresh memory is otherwise faulted in 4 KiB at a time, which outweighs the read. */
static void ask_for_huge_pages(const wfs_piece *piece)
{
    uint64_t start = wfs_py_round_up((uintptr_t)piece->to, HUGE_PAGE);
    uint64_t end = ((uintptr_t)piece->to + piece->length) / HUGE_PAGE * HUGE_PAGE;
    if (start < end)
        madvise(wfs_py_pointer(start), end - start, MADV_HUGEPAGE);
}

/* With the GIL. */
static void release(copy *self)
{
    Py_DecRef(self->held);
    free(self->pieces);
    free(self);
}

/* Returns whether it is an orphan. */
static bool end(copy *self)
{
    pthread_mutex_lock(&self->lock);
    self->running = false;
    bool is_orphan = self->is_orphan;
    pthread_cond_broadcast(&self->ended);
    pthread_mutex_unlock(&self->lock);
    return is_orphan;
}

static void *run(void *context)
{
    copy *self = context;
    for (size_t i = 0; !self->to_gpu && i < self->count; i++)
        ask_for_huge_pages(&self->pieces[i]);
    self->result = (self->to_gpu ? wfs_copy_to_gpu : wfs_copy_to_host)(
        self->checkpoint, self->pieces, self->count, note_progress, self, &self->error);
    if (end(self) && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        release(self);
        PyGILState_Release(state);
    }
    return NULL;
}

/* True once the copy has ended. */
static bool wait_for(copy *self, double seconds)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    int64_t nanoseconds = until.tv_nsec + (int64_t)(seconds * NANOSECONDS);
    until.tv_sec += nanoseconds / NANOSECONDS;
    until.tv_nsec = nanoseconds % NANOSECONDS;
    pthread_mutex_lock(&self->lock);
    for (int result = 0; self->running && result == 0;)
        result = pthread_cond_timedwait(&self->ended, &self->lock, &until);
    bool has_ended = !self->running;
    pthread_mutex_unlock(&self->lock);
    return has_ended;
}

/* A copy that does not stop keeps its destinations alive, and so may write on without harm. */
static void stop(copy *self)
{
    if (!atomic_exchange(&self->stopped, true))
        WFS_UNLOCKED(wait_for(self, MAX_STOPPING));
}

static bool leave_running(copy *self)
{
    stop(self);
    pthread_mutex_lock(&self->lock);
    bool is_running = self->running;
    self->is_orphan = is_running;
    pthread_mutex_unlock(&self->lock);
    return is_running;
}

static void destroy(PyObject *capsule)
{
    copy *self = PyCapsule_GetPointer(capsule, CAPSULE);
    if (wfs_py_is_inherited(capsule) || !leave_running(self))
        release(self);
}

static bool read_pieces(copy *self, PyObject *list)
{
    self->count = (size_t)PyList_Size(list);
    self->pieces = calloc(self->count + 1, sizeof(*self->pieces));
    if (!self->pieces)
        return PyErr_NoMemory() != NULL;
    for (size_t i = 0; i < self->count; i++) {
        long long tensor; /* -1 becomes WFS_LAYOUT */
        unsigned long long offset;
        unsigned long long length;
        unsigned long long to;
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)i), "LKKK", &tensor, &offset,
                              &length, &to))
            return false;
        self->pieces[i] = (wfs_piece){(uint64_t)tensor, offset, length, wfs_py_pointer(to)};
    }
    return true;
}

static void init_waiting(copy *self)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->ended, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&self->lock, NULL);
}

/* The thread takes no signal, so that each reaches Python's. Returns an errno value. */
static int start_thread(copy *self)
{
    sigset_t blocked;
    sigset_t usual;
    pthread_t thread;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &usual);
    int code = pthread_create(&thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return code ? code : pthread_detach(thread);
}

PyObject *wfs_py_start(PyObject *module, PyObject *arguments)
{
    wfs_checkpoint *checkpoint;
    PyObject *pieces;
    PyObject *owners;
    int to_gpu;
    if (!PyArg_ParseTuple(arguments, "O&O!pO", wfs_py_to_checkpoint, &checkpoint, &PyList_Type,
                          &pieces, &to_gpu, &owners))
        return NULL;
    copy *self = malloc(sizeof(*self));
    if (!self)
        return PyErr_NoMemory();
    WFS_PY_OWNED capsule = wfs_py_capsule(self, CAPSULE, destroy);
    if (!capsule) {
        free(self);
        return NULL;
    }
    *self = (copy){Py_NewRef(arguments), checkpoint, .to_gpu = to_gpu};
    init_waiting(self);
    if (!read_pieces(self, pieces))
        return NULL;
    self->running = true;
    int code = start_thread(self);
    if (code) {
        wfs_error error = {.code = code};
        snprintf(error.message, sizeof(error.message), "cannot start a thread: %s", strerror(code));
        self->running = false;
        return wfs_py_raise(&error);
    }
    return Py_XNewRef(capsule);
}

static int to_copy(PyObject *capsule, void *self)
{
    if (!(*(void **)self = PyCapsule_GetPointer(capsule, CAPSULE)))
        return 0;
    if (wfs_py_is_inherited(capsule))
        PyErr_SetString(PyExc_RuntimeError, "a load cannot go on in a forked process");
    return !PyErr_Occurred();
}

PyObject *wfs_py_wait(PyObject *module, PyObject *arguments)
{
    copy *self;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "O&d", to_copy, &self, &seconds))
        return NULL;
    if (!WFS_UNLOCKED(wait_for(self, seconds)))
        return PyLong_FromUnsignedLongLong(self->done);
    return self->result < 0 ? wfs_py_raise(&self->error) : Py_NewRef(Py_None);
}

PyObject *wfs_py_stop(PyObject *module, PyObject *arguments)
{
    PyObject *capsule;
    copy *self;
    if (!PyArg_ParseTuple(arguments, "O", &capsule) ||
        !(self = PyCapsule_GetPointer(capsule, CAPSULE)))
        return NULL;
    if (!wfs_py_is_inherited(capsule))
        stop(self);
    return Py_NewRef(Py_None);
}
