#include "backend/cuda/driver/side.h"

#include <assert.h>

#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

/* Four times what a context takes on an H100 while it is made. Less is left to the program. */
#define MIN_FREE_MEMORY (2 * WFS_GIB)

/* Seconds without a hold, after which it is destroyed: longer than a pause between two shards. */
#define LINGER 0.5
/* Seconds before another attempt, after one that failed. */
#define RETRY 10.0
/* Seconds that making and destroying may take, before they count as stuck. */
#define MAKING_PATIENCE 5.0
#define DESTROYING_PATIENCE 0.25

typedef enum state {
    ABSENT,
    COMING,
    READY,
    GOING,
} state;

typedef struct loaded_kernel {
    CUmodule module;
    CUfunction function;
    bool was_tried;
} loaded_kernel;

struct wfs_side {
    struct wfs_side *next;
    const wfs_cuda *cu;
    CUdevice device;
    _Atomic state state; /* as the others, it changes only under the lock */
    _Atomic double refused_until;
    CUcontext context;
    pthread_mutex_t kernels_lock; /* held in the driver, unlike the other */
    loaded_kernel kernels[WFS_KERNEL_COUNT];
};

/* The driver's lock on allocations is the process's, so a hold is one on every GPU. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* prepared with the first side */
    wfs_side *first;
    size_t holds;
    double released_at;
    atomic_size_t destroying;
    double destroying_since;
} sides = {.lock = PTHREAD_MUTEX_INITIALIZER};

wfs_side *wfs_side_of(const wfs_cuda *cu, CUdevice device, bool owns_gpu)
{
    WFS_LOCK(&sides.lock);
    for (wfs_side *side = sides.first; side; side = side->next)
        if (side->device == device)
            return side;
    wfs_side *side = malloc(sizeof(*side));
    if (!side)
        return NULL;
    *side = (wfs_side){sides.first, cu, device, .kernels_lock = PTHREAD_MUTEX_INITIALIZER};
    if (owns_gpu && cu->PrimaryRetain(&side->context, device) == CUDA_SUCCESS)
        side->state = READY;
    if (!sides.first)
        wfs_cond_init(&sides.changed);
    return sides.first = side;
}

void wfs_sides_hold(void)
{
    WFS_LOCK(&sides.lock);
    sides.holds++;
}

void wfs_sides_release(void)
{
    WFS_LOCK(&sides.lock);
    assert(sides.holds);
    sides.released_at = wfs_now();
    if (--sides.holds == 0)
        pthread_cond_broadcast(&sides.changed);
}

bool wfs_side_is_ready(const wfs_side *side)
{
    return side->state == READY && !sides.destroying;
}

/* NULL if the driver refuses, as it may in exclusive mode or under MPS. */
static CUcontext make_context(const wfs_side *side)
{
    CUcontext context = NULL;
    WFS_AUTO(wfs_cuda_background) background = {0};
    if (!wfs_cuda_background_begin(&background) ||
        side->cu->CtxCreate(&context, 0, side->device) != CUDA_SUCCESS)
        return NULL;
    /* Half of its memory is a stack for every thread that the GPU could run. */
    side->cu->CtxSetLimit(CU_LIMIT_STACK_SIZE, 0);
    side->cu->CtxPop(&context);
    return context;
}

static void announce(wfs_side *side, CUcontext context)
{
    WFS_LOCK(&sides.lock);
    side->context = context;
    side->refused_until = context ? 0 : wfs_now() + RETRY;
    side->state = context ? READY : ABSENT;
    pthread_cond_broadcast(&sides.changed);
}

/* Waits until nobody has held it for a while. Then it is the caller's to destroy. */
static void await_disuse(wfs_side *side)
{
    WFS_LOCK(&sides.lock);
    while (sides.holds || wfs_now() < sides.released_at + LINGER) {
        if (sides.holds)
            pthread_cond_wait(&sides.changed, &sides.lock);
        else
            wfs_wait_until(&sides.changed, &sides.lock, sides.released_at + LINGER);
    }
    sides.destroying++;
    sides.destroying_since = wfs_now();
    side->state = GOING;
}

static void destroy_context(wfs_side *side)
{
    WFS_AUTO(wfs_cuda_background) background = {0};
    if (!wfs_cuda_background_begin(&background))
        return;
    for (size_t i = 0; i < WFS_KERNEL_COUNT; i++) {
        if (side->kernels[i].module)
            side->cu->ModuleUnload(side->kernels[i].module);
        side->kernels[i] = (loaded_kernel){0};
    }
    side->cu->CtxDestroy(side->context);
}

/* The life of one context. */
static void *keep(void *argument)
{
    wfs_side *side = argument;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    side->cu->ExchangeCaptureMode(&mode);
    CUcontext context = make_context(side);
    announce(side, context);
    if (!context)
        return NULL;
    await_disuse(side);
    destroy_context(side);
    WFS_LOCK(&sides.lock);
    sides.destroying--;
    side->state = ABSENT;
    pthread_cond_broadcast(&sides.changed);
    return NULL;
}

static void request(wfs_side *side)
{
    if (side->state != ABSENT || wfs_now() < side->refused_until)
        return;
    size_t available = 0;
    size_t total;
    side->cu->MemGetInfo(&available, &total);
    WFS_LOCK(&sides.lock);
    if (side->state != ABSENT)
        return;
    if (available >= MIN_FREE_MEMORY && wfs_thread_start(NULL, keep, side, NULL) == 0)
        side->state = COMING;
    else
        side->refused_until = wfs_now() + LINGER;
}

bool wfs_side_is_coming(const wfs_side *side)
{
    return side->state == COMING;
}

bool wfs_side_request(wfs_side *side)
{
    if (!sides.destroying)
        request(side);
    return wfs_side_is_coming(side);
}

bool wfs_sides_allow_allocation(void)
{
    WFS_LOCK(&sides.lock);
    double deadline = sides.destroying_since + DESTROYING_PATIENCE;
    while (sides.destroying && wfs_now() < deadline)
        wfs_wait_until(&sides.changed, &sides.lock, deadline);
    return !sides.destroying;
}

bool wfs_side_await(wfs_side *side)
{
    if (!wfs_sides_allow_allocation())
        return false;
    request(side);
    WFS_LOCK(&sides.lock);
    double deadline = wfs_now() + MAKING_PATIENCE;
    while (side->state == COMING && wfs_now() < deadline)
        wfs_wait_until(&sides.changed, &sides.lock, deadline);
    return side->state == READY;
}

CUcontext wfs_side_context(const wfs_side *side)
{
    assert(side->state == READY);
    return side->context;
}

wfs_cuda_visit wfs_side_visit(const wfs_side *side)
{
    return wfs_cuda_visit_begin(side->cu, wfs_side_context(side));
}

static void load_kernel(const wfs_cuda *cu, const wfs_kernel *kernel, loaded_kernel *k)
{
    k->was_tried = true;
    if (cu->ModuleLoadData(&k->module, kernel->image) != CUDA_SUCCESS ||
        cu->ModuleGetFunction(&k->function, k->module, kernel->symbol) != CUDA_SUCCESS)
        k->function = NULL;
}

CUfunction wfs_side_kernel(wfs_side *side, const wfs_kernel *kernel, uint64_t destination)
{
    const wfs_cuda *cu = side->cu;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(side);
    CUdeviceptr seen = 0;
    cu->PointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, destination);
    if (!visit.cu || seen != destination)
        return NULL;
    loaded_kernel *k = &side->kernels[kernel->number];
    WFS_LOCK(&side->kernels_lock);
    if (!k->was_tried)
        load_kernel(cu, kernel, k);
    return k->function;
}
