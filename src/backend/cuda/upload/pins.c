#include "backend/cuda/upload/pins.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "os/pages.h"
#include "os/threads.h"

/* Each takes one of the 65,530 mappings that a process may have. */
#define MAX_PINS 16384
/* Making room empties the link first, so it is done for several windows at once. */
#define FREED_AT_ONCE (256 * WFS_MIB)
/* A window's page tables are filled in steps that double from this size. */
#define FIRST_STEP (256 * WFS_KIB)
/* A fault on a cached page counts as major too, if it has to be tried again. */
#define MAX_MAJOR_FAULTS 3
/* Seconds: longer than the pauses between the copies of a model that is loaded slab by slab. */
#define LINGER 0.05

void wfs_pins_init(wfs_pins *pins, const wfs_gpu *gpu)
{
    *pins = (wfs_pins){gpu, .lock = PTHREAD_MUTEX_INITIALIZER, .end = &pins->first};
    wfs_cond_init(&pins->changed);
}

static _Atomic uint64_t *counter(const wfs_pins *pins)
{
    return &pins->gpu->account.host_budget->mapped[pins->gpu->account.index];
}

static void unmap(wfs_pin *pin)
{
    munmap(pin->bytes, pin->length);
    free(pin);
}

static long major_faults(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_majflt;
}

/* To a user who may not write the file, Linux says that it is all cached. Faults would then read it
 * a little at a time, so the first few that wait for the source end the attempt. */
static wfs_reason populate(const wfs_pin *pin)
{
    long before = major_faults();
    for (uint64_t at = 0, step; at < pin->length; at += step) {
        step = wfs_min(wfs_max(at, FIRST_STEP), pin->length - at);
        /* EINVAL only means a kernel from before 5.14, where registering does this work. */
        if (madvise(pin->bytes + at, step, MADV_POPULATE_READ) < 0)
            return errno == EINVAL ? WFS_NO_REASON : WFS_REFUSED;
        if (major_faults() - before > MAX_MAJOR_FAULTS && at + step < pin->length)
            return WFS_NOT_CACHED;
    }
    return WFS_NO_REASON;
}

/* MAP_SHARED, since the driver would copy every page of a private mapping to register it. */
static wfs_reason map(wfs_source *source, wfs_pin *pin)
{
    int fd = wfs_source_descriptor(source);
    if (fd < 0)
        return WFS_REFUSED;
    if (!wfs_source_is_cached(source, pin->start, pin->length))
        return WFS_NOT_CACHED;
    pin->bytes = mmap(NULL, pin->length, PROT_READ, MAP_SHARED, fd, (off_t)pin->start);
    if (pin->bytes == MAP_FAILED)
        return WFS_REFUSED;
    /* A child would keep the file, and its file system, in use for good. */
    madvise(pin->bytes, pin->length, MADV_DONTFORK);
    wfs_reason reason = populate(pin);
    if (reason)
        munmap(pin->bytes, pin->length);
    return reason;
}

wfs_reason wfs_pin_map(const wfs_pages *pages, wfs_pin **pin)
{
    wfs_source *source = pages->source;
    WFS_AUTOFREE wfs_pin *made = malloc(sizeof(*made));
    if (!made || wfs_source_hold(source, NULL) < 0)
        return WFS_REFUSED;
    uint64_t start = pages->start - pages->start % wfs_mapping_size(1);
    *made = (wfs_pin){.stamp = *wfs_source_stamp(source),
                      .series = pages->series,
                      .start = start,
                      .length = wfs_mapping_size(pages->end - start),
                      .users = 1};
    wfs_reason reason = map(source, made);
    wfs_source_release(source);
    *pin = reason ? NULL : WFS_STEAL(made);
    return reason;
}

/* By faults, since advice would cache them in pages of 4 KiB, which are slow to register. */
void wfs_pages_fetch(const wfs_pages *pages)
{
    if (wfs_source_hold(pages->source, NULL) < 0)
        return;
    int fd = wfs_source_descriptor(pages->source);
    uint64_t length = pages->end - pages->start;
    char *bytes = mmap(NULL, length, PROT_READ, MAP_SHARED, fd, (off_t)pages->start);
    if (bytes != MAP_FAILED) {
        madvise(bytes, length, MADV_DONTFORK);
        madvise(bytes, length, MADV_HUGEPAGE);
        madvise(bytes, length, MADV_POPULATE_READ);
        munmap(bytes, length);
    }
    wfs_source_release(pages->source);
}

/* Under the lock. */
static void append(wfs_pins *pins, wfs_pin *pin)
{
    pin->next = NULL;
    *pins->end = pin;
    pins->end = &pin->next;
}

/* Under the lock. */
static wfs_pin *unlist(wfs_pins *pins, wfs_pin **link)
{
    wfs_pin *pin = *link;
    if (!(*link = pin->next))
        pins->end = link;
    return pin;
}

bool wfs_pages_advance(wfs_pages *pages, uint64_t size)
{
    pages->start = pages->end;
    pages->end = wfs_min(pages->start + size, wfs_source_size(pages->source));
    return pages->start < pages->end;
}

bool wfs_pin_holds(const wfs_pin *pin, const wfs_pages *pages)
{
    return pin->start <= pages->start && pages->end <= pin->start + pin->length &&
           pin->series == pages->series &&
           wfs_stamp_equal(&pin->stamp, wfs_source_stamp(pages->source));
}

wfs_pin *wfs_pin_find(wfs_pins *pins, const wfs_pages *pages)
{
    WFS_LOCK(&pins->lock);
    for (wfs_pin **link = &pins->first, *pin; (pin = *link); link = &pin->next) {
        if (wfs_pin_holds(pin, pages)) {
            append(pins, unlist(pins, link));
            pin->users++;
            return pin;
        }
    }
    return NULL;
}

static bool is_of(const wfs_pin *pin, const wfs_layout *layout)
{
    for (size_t i = 0; layout && i < layout->source_count; i++)
        if (wfs_stamp_equal(&pin->stamp, wfs_source_stamp(layout->sources[i])))
            return true;
    return false;
}

static wfs_pin *take_oldest(wfs_pins *pins, const wfs_layout *spared)
{
    WFS_LOCK(&pins->lock);
    wfs_pin **link = &pins->first;
    while (*link && ((*link)->users || is_of(*link, spared)))
        link = &(*link)->next;
    if (!*link)
        return NULL;
    pins->dropping++;
    return unlist(pins, link);
}

static void unregister(const wfs_pins *pins, const wfs_pin *pin)
{
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(pins->gpu->side);
    pins->gpu->cu->MemHostUnregister(pin->bytes);
}

/* Returns the bytes freed. SPARED may be NULL. */
static uint64_t drop_oldest(wfs_pins *pins, const wfs_layout *spared)
{
    wfs_pin *pin = take_oldest(pins, spared);
    if (!pin)
        return 0;
    uint64_t length = pin->length;
    unregister(pins, pin);
    wfs_sides_release();
    unmap(pin);
    *counter(pins) -= length;
    pins->count--;
    WFS_LOCK(&pins->lock);
    pins->dropping--;
    pthread_cond_broadcast(&pins->changed);
    return length;
}

bool wfs_pin_reserve(wfs_pins *pins, const wfs_pin *pin, const wfs_layout *layout)
{
    bool keeps = pins->gpu->settings.pin;
    while (pins->count >= MAX_PINS ||
           !wfs_host_budget_take(pins->gpu->account.host_budget, counter(pins), pin->length)) {
        uint64_t freed = drop_oldest(pins, keeps ? layout : NULL);
        if (!freed)
            return false;
        for (uint64_t more = freed; !keeps && more && freed < FREED_AT_ONCE; freed += more)
            more = drop_oldest(pins, NULL);
    }
    return true;
}

CUresult wfs_pin_register(wfs_pins *pins, wfs_pin *pin)
{
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(pins->gpu->side);
    unsigned flags =
        CU_MEMHOSTREGISTER_READ_ONLY | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE;
    CUresult result = visit.cu ? pins->gpu->cu->MemHostRegister(pin->bytes, pin->length, flags)
                               : CUDA_ERROR_INVALID_CONTEXT;
    if (result != CUDA_SUCCESS) {
        *counter(pins) -= pin->length;
        return result;
    }
    wfs_sides_hold();
    pin->is_registered = true;
    pins->count++;
    WFS_LOCK(&pins->lock);
    append(pins, pin);
    return result;
}

void wfs_pin_return(wfs_pins *pins, wfs_pin *pin)
{
    if (pin && !pin->is_registered) {
        unmap(pin);
    } else if (pin) {
        WFS_LOCK(&pins->lock);
        pin->users--;
    }
}

/* Makes SCRATCH the spare one. Returns whether there was another, which is freed. */
static bool replace_scratch(wfs_pins *pins, CUdeviceptr scratch)
{
    CUdeviceptr former = atomic_exchange(&pins->spare_scratch, scratch);
    if (!former)
        return false;
    wfs_cuda_visit visit = wfs_side_visit(pins->gpu->side);
    pins->gpu->cu->MemFree(former);
    wfs_cuda_visit_clear(&visit);
    wfs_sides_release();
    return true;
}

CUdeviceptr wfs_scratch_take(wfs_pins *pins, uint64_t size)
{
    CUdeviceptr scratch = atomic_exchange(&pins->spare_scratch, 0);
    if (scratch)
        return scratch;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(pins->gpu->side);
    if (!visit.cu || pins->gpu->cu->MemAlloc(&scratch, size) != CUDA_SUCCESS)
        return 0;
    wfs_sides_hold();
    return scratch;
}

void wfs_scratch_return(wfs_pins *pins, CUdeviceptr scratch)
{
    replace_scratch(pins, scratch);
    if (pins->gpu->settings.pin)
        replace_scratch(pins, 0);
    wfs_pins_release_later(pins);
}

void wfs_pins_drop(wfs_pins *pins)
{
    replace_scratch(pins, 0);
    while (drop_oldest(pins, NULL))
        ;
    WFS_LOCK(&pins->lock);
    while (pins->dropping)
        pthread_cond_wait(&pins->changed, &pins->lock);
}

void wfs_pins_clear(wfs_pins *pins)
{
    wfs_pins_drop(pins);
    WFS_LOCK(&pins->lock);
    pins->is_closing = true;
    pthread_cond_broadcast(&pins->changed);
    while (pins->has_releaser)
        pthread_cond_wait(&pins->changed, &pins->lock);
    pthread_cond_destroy(&pins->changed);
}

static bool release_one(wfs_pins *pins)
{
    WFS_AUTO(wfs_cuda_scope) scope = {0};
    return wfs_cuda_enter(&scope, pins->gpu->device, NULL) == 0 &&
           (replace_scratch(pins, 0) || drop_oldest(pins, NULL));
}

/* Under the lock. */
static bool has_unused(const wfs_pins *pins)
{
    const wfs_pin *pin = pins->first;
    while (pin && pin->users)
        pin = pin->next;
    return pin || pins->spare_scratch;
}

/* Waits for the link to fall idle. False, with the releaser signed off, if its work is over. */
static bool await_turn(wfs_pins *pins, bool may_go_on)
{
    WFS_LOCK(&pins->lock);
    while (!pins->is_closing && wfs_now() < pins->sent_at + LINGER)
        wfs_wait_until(&pins->changed, &pins->lock, pins->sent_at + LINGER);
    pins->has_releaser = may_go_on && has_unused(pins);
    pthread_cond_broadcast(&pins->changed);
    return pins->has_releaser;
}

static void *release(void *context)
{
    wfs_pins *pins = context;
    for (bool released = true; await_turn(pins, released);) {
        WFS_AUTO(wfs_cuda_background) background = {0};
        released = wfs_cuda_background_begin(&background) && release_one(pins);
    }
    return NULL;
}

static bool start_releaser(wfs_pins *pins)
{
    WFS_LOCK(&pins->lock);
    if (pins->has_releaser || !has_unused(pins))
        return true;
    return pins->has_releaser = wfs_thread_start(NULL, release, pins, NULL) == 0;
}

void wfs_pins_release_later(wfs_pins *pins)
{
    if (!pins->gpu->settings.pin && !start_releaser(pins))
        wfs_pins_drop(pins);
}
