#include "os/parallel.h"

#include <assert.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"

typedef struct running {
    const wfs_loop *loop;
    pthread_t caller;
    double watch_at;      /* the caller's alone */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t thread_ended;
    size_t threads_ended;
    uint64_t next;
    bool is_stopped;
    uint64_t failed; /* the lowest number that did, or UINT64_MAX */
    wfs_error failure;
} running;

static bool take_step(running *self, uint64_t *number)
{
    WFS_LOCK(&self->lock);
    if (self->is_stopped || self->next == self->loop->count)
        return false;
    *number = self->next++;
    return true;
}

static void note_failure(running *self, uint64_t number, const wfs_error *error)
{
    WFS_LOCK(&self->lock);
    self->is_stopped = true;
    if (number < self->failed) {
        self->failed = number;
        self->failure = *error;
    }
}

static void watch(running *self)
{
    bool stops = self->loop->watch(self->loop->context);
    self->watch_at = wfs_now() + self->loop->period;
    WFS_LOCK(&self->lock);
    self->is_stopped |= stops;
}

static void run_steps(void *context)
{
    running *self = context;
    const wfs_loop *loop = self->loop;
    bool watches = loop->watch && pthread_equal(pthread_self(), self->caller);
    WFS_AUTOFREE void *scratch = calloc(1, wfs_max(loop->scratch_size, 1));
    wfs_error error;
    /* Without scratch it takes no step, since a later one may wait for that. */
    if (!scratch) {
        wfs_error_set(&error, ENOMEM, "out of memory");
        note_failure(self, loop->count, &error);
    }
    for (uint64_t number; take_step(self, &number);) {
        if (loop->step(loop->context, number, scratch, &error) < 0)
            note_failure(self, number, &error);
        else if (watches && number + 1 < loop->count && wfs_now() >= self->watch_at)
            watch(self);
    }
    if (scratch && loop->clear_scratch)
        loop->clear_scratch(scratch);
    WFS_LOCK(&self->lock);
    self->threads_ended++;
    pthread_cond_signal(&self->thread_ended);
}

/* Waits until it is time to watch. False if there is nothing left to watch. */
static bool wait_to_watch(running *self, size_t threads)
{
    WFS_LOCK(&self->lock);
    while (self->threads_ended < threads && !self->is_stopped) {
        if (wfs_now() >= self->watch_at)
            return true;
        wfs_wait_until(&self->thread_ended, &self->lock, self->watch_at);
    }
    return false;
}

int wfs_loop_run(const wfs_loop *loop, uint64_t *started, wfs_error *error)
{
    static const wfs_numa unplaced;
    assert(loop->threads > 0 || loop->count <= 1);
    running self = {.loop = loop,
                    .caller = pthread_self(),
                    .watch_at = wfs_now() + loop->period,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .failed = UINT64_MAX};
    wfs_cond_init(&self.thread_ended);

    wfs_thread_group group = {0};
    if (loop->count > 1)
        wfs_thread_group_start(&group, wfs_min(loop->threads, loop->count),
                               loop->numa ? loop->numa : &unplaced, run_steps, &self, NULL);
    if (group.count == 0)
        run_steps(&self);
    while (loop->watch && wait_to_watch(&self, group.count))
        watch(&self);
    wfs_thread_group_clear(&group);
    pthread_cond_destroy(&self.thread_ended);

    if (started)
        *started = self.next;
    if (self.failed != UINT64_MAX)
        return wfs_fail_with(error, &self.failure);
    return 0;
}
