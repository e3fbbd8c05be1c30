#include "backend/cuda/mapper.h"

#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

/* Windows: a layer or so, within which programs take tensors in any order. */
#define AHEAD 8
/* Of those, the ones that are read if they are not cached, so that the disk has work while the
 * program does its own. More would cost a program that wants only some of the tensors. */
#define FETCHED 2
#define MAX_READY (2 * AHEAD)
/* Seconds. */
#define LINGER 0.05

struct wfs_mapper {
    wfs_gpu *gpu;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wfs_pages next; /* has a reference to its source while the thread runs */
    uint64_t size;
    size_t wanted;  /* windows from `next` on */
    wfs_pages busy; /* being mapped, if it has a source */
    wfs_pin *ready[MAX_READY];
    size_t made;
};

wfs_mapper *wfs_mapper_new(wfs_gpu *gpu)
{
    wfs_mapper *mapper = malloc(sizeof(*mapper));
    if (mapper) {
        *mapper = (wfs_mapper){gpu, PTHREAD_MUTEX_INITIALIZER};
        wfs_cond_init(&mapper->changed);
    }
    return mapper;
}

static void await_end(wfs_mapper *mapper)
{
    WFS_LOCK(&mapper->lock);
    while (mapper->next.source)
        pthread_cond_wait(&mapper->changed, &mapper->lock);
}

void wfs_mapper_free(wfs_mapper *mapper)
{
    await_end(mapper);
    pthread_cond_destroy(&mapper->changed);
    free(mapper);
}

/* Under the lock, as are the next two. */
static wfs_pin **find_ready(wfs_mapper *mapper, const wfs_pages *window)
{
    for (size_t i = 0; i < MAX_READY; i++)
        if (mapper->ready[i] && wfs_pin_holds(mapper->ready[i], window))
            return &mapper->ready[i];
    return NULL;
}

static bool is_busy_with(const wfs_mapper *mapper, const wfs_pages *window)
{
    return mapper->busy.source && mapper->busy.start == window->start &&
           mapper->busy.series == window->series;
}

static void map_next(wfs_mapper *mapper)
{
    wfs_pages window = mapper->next;
    if (!wfs_pages_advance(&window, mapper->size)) {
        mapper->wanted = 0;
        return;
    }
    mapper->next = window;
    bool is_near = AHEAD - mapper->wanted-- < FETCHED;
    wfs_pin *pin = wfs_pin_find(mapper->gpu, &window);
    if (!pin && !find_ready(mapper, &window)) {
        WFS_AUTOPTR(wfs_source) source = wfs_source_ref(window.source);
        mapper->busy = window;
        pthread_mutex_unlock(&mapper->lock);
        wfs_reason reason = wfs_pin_map(&window, &pin);
        pthread_mutex_lock(&mapper->lock);
        mapper->busy.source = NULL;
        pthread_cond_broadcast(&mapper->changed);
        if (reason == WFS_NOT_CACHED && is_near && mapper->gpu->settings.io != WFS_IO_DIRECT) {
            pthread_mutex_unlock(&mapper->lock);
            wfs_pages_fetch(&window);
            pthread_mutex_lock(&mapper->lock);
            return;
        }
        if (!pin) {
            mapper->wanted = 0;
            return;
        }
        /* The oldest gives way. */
        wfs_pin **place = &mapper->ready[mapper->made++ % MAX_READY];
        wfs_pin *oldest = *place;
        *place = pin;
        pin = oldest;
    }
    wfs_pin_return(mapper->gpu, pin);
}

static void *run_mapper(void *context)
{
    wfs_mapper *mapper = context;
    WFS_LOCK(&mapper->lock);
    for (double deadline = wfs_now() + LINGER; mapper->wanted || wfs_now() < deadline;) {
        if (mapper->wanted) {
            map_next(mapper);
            deadline = wfs_now() + LINGER;
        } else {
            wfs_wait_until(&mapper->changed, &mapper->lock, deadline);
        }
    }
    for (size_t i = 0; i < MAX_READY; i++)
        wfs_pin_return(mapper->gpu, WFS_STEAL(mapper->ready[i]));
    wfs_source_unref(WFS_STEAL(mapper->next.source));
    pthread_cond_broadcast(&mapper->changed);
    return NULL;
}

wfs_pin *wfs_mapper_visit(wfs_mapper *mapper, const wfs_pages *window, uint64_t size)
{
    WFS_LOCK(&mapper->lock);
    if (!mapper->next.source && wfs_thread_start(NULL, run_mapper, mapper, NULL) < 0)
        return NULL;
    WFS_AUTOPTR(wfs_source) before = mapper->next.source;
    mapper->next = *window;
    wfs_source_ref(window->source);
    mapper->size = size;
    mapper->wanted = AHEAD;
    pthread_cond_broadcast(&mapper->changed);
    while (is_busy_with(mapper, window))
        pthread_cond_wait(&mapper->changed, &mapper->lock);
    wfs_pin **found = find_ready(mapper, window);
    return found ? WFS_STEAL(*found) : NULL;
}
