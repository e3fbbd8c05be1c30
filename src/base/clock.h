/* Monotonic time in seconds, and waits measured against it. */
#pragma once

#include <pthread.h>
#include <time.h>

static inline double wfs_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline double wfs_now(void)
{
    return wfs_clock(CLOCK_MONOTONIC);
}

static inline void wfs_sleep(double seconds)
{
    struct timespec span = {.tv_sec = (time_t)seconds};
    span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
    nanosleep(&span, NULL);
}

/* Prepares a condition variable for wfs_wait_until. */
static inline void wfs_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

static inline void wfs_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, double deadline)
{
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    pthread_cond_timedwait(cond, mutex, &until);
}
