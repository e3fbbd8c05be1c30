#include "os/background_call.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "os/threads.h"

typedef struct batch {
    wfs_refs refs;
    void (*run)(void *item);
    size_t count;
    atomic_size_t next;
    pthread_mutex_t lock; /* guards `done` */
    pthread_cond_t ended;
    size_t done;
    void *items[];
} batch;

static atomic_size_t running;

static void batch_unref(batch *self)
{
    if (!wfs_refs_drop(&self->refs))
        return;
    pthread_cond_destroy(&self->ended);
    free(self);
}
WFS_DEFINE_AUTOPTR(batch, batch_unref)

static void *work(void *argument)
{
    batch *self = argument;
    for (size_t index; (index = self->next++) < self->count;) {
        self->run(self->items[index]);
        WFS_LOCK(&self->lock);
        if (++self->done == self->count)
            pthread_cond_signal(&self->ended);
    }
    batch_unref(self);
    running--;
    return NULL;
}

static void add_thread(batch *self)
{
    wfs_refs_take(&self->refs);
    running++;
    if (wfs_thread_start(NULL, work, self, NULL) < 0)
        work(self);
}

/* Returns how many have ended by then. */
static size_t wait_for(batch *self, double seconds)
{
    WFS_LOCK(&self->lock);
    for (double deadline = wfs_now() + seconds; self->done < self->count && wfs_now() < deadline;)
        wfs_wait_until(&self->ended, &self->lock, deadline);
    return self->done;
}

bool wfs_background_calls_run(void *const *items, size_t count, void (*run)(void *item),
                              double patience)
{
    WFS_AUTOPTR(batch) self = count ? malloc(sizeof(*self) + count * sizeof(*items)) : NULL;
    if (!self) {
        for (size_t i = 0; i < count; i++)
            run(items[i]);
        return true;
    }
    *self = (batch){.refs = 1, .run = run, .count = count, .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&self->ended);
    memcpy(self->items, items, count * sizeof(*items));
    add_thread(self);
    for (size_t done = wait_for(self, patience), before; done < count;) {
        before = done;
        done = wait_for(self, patience * WFS_BACKGROUND_CALL_IMPATIENCE);
        if (done > before)
            continue;
        if (self->next >= count)
            return false;
        add_thread(self);
    }
    return true;
}

size_t wfs_background_calls_running(void)
{
    return running;
}
