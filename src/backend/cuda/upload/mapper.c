#include "backend/cuda/upload/mapper.h"

#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

/* Of the windows ahead, the ones that are read if they are not cached, so that the disk has work
 * while the program does its own. More would cost a program that wants only some of the tensors. */
#define FETCHED 2
/* Seconds. */
#define LINGER 0.05

void wfs_mapper_init(wfs_mapper *mapper, wfs_pins *pins)
{
    *mapper = (wfs_mapper){pins, PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&mapper->changed);
}

void wfs_mapper_clear(wfs_mapper *mapper)
{
    WFS_LOCK(&mapper->lock);
    while (mapper->next.source)
        pthread_cond_wait(&mapper->changed, &mapper->lock);
    pthread_cond_destroy(&mapper->changed);
}

/* Under the lock, as are the next two. */
static wfs_pin **find_ready(wfs_mapper *mapper, const wfs_pages *window)
{
    for (size_t i = 0; i < WFS_COUNT(mapper->ready); i++)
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
    bool is_near = WFS_SERIES_AHEAD - mapper->wanted-- < FETCHED;
    wfs_pin *pin = wfs_pin_find(mapper->pins, &window);
    if (!pin && !find_ready(mapper, &window)) {
        WFS_AUTOPTR(wfs_source) source = wfs_source_ref(window.source);
        mapper->busy = window;
        pthread_mutex_unlock(&mapper->lock);
        wfs_reason reason = wfs_pin_map(&window, &pin);
        pthread_mutex_lock(&mapper->lock);
        mapper->busy.source = NULL;
        pthread_cond_broadcast(&mapper->changed);
        if (reason == WFS_NOT_CACHED && is_near &&
            mapper->pins->gpu->settings.io != WFS_IO_DIRECT) {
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
        wfs_pin **place = &mapper->ready[mapper->made++ % WFS_COUNT(mapper->ready)];
        wfs_pin *oldest = *place;
        *place = pin;
        pin = oldest;
    }
    wfs_pin_return(mapper->pins, pin);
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
    for (size_t i = 0; i < WFS_COUNT(mapper->ready); i++)
        wfs_pin_return(mapper->pins, WFS_STEAL(mapper->ready[i]));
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
    mapper->wanted = WFS_SERIES_AHEAD;
    pthread_cond_broadcast(&mapper->changed);
    while (is_busy_with(mapper, window))
        pthread_cond_wait(&mapper->changed, &mapper->lock);
    wfs_pin **found = find_ready(mapper, window);
    return found ? WFS_STEAL(*found) : NULL;
}
