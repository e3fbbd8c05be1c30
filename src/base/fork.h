/* State of the whole process that a forked child can go on using. */
#pragma once

#include <pthread.h>

/* Makes fork wait for MUTEX, which a child could otherwise inherit locked by a thread that it does
 * not have. In the child, the statement AFRESH runs first. Once in a file. */
#define WFS_HOLD_ACROSS_FORK(mutex, afresh)                                                        \
    static void before_fork(void)                                                                  \
    {                                                                                              \
        pthread_mutex_lock(mutex);                                                                 \
    }                                                                                              \
    static void after_fork(void)                                                                   \
    {                                                                                              \
        pthread_mutex_unlock(mutex);                                                               \
    }                                                                                              \
    static void in_forked_child(void)                                                              \
    {                                                                                              \
        afresh;                                                                                    \
        after_fork();                                                                              \
    }                                                                                              \
    __attribute__((constructor)) static void watch_forks(void)                                     \
    {                                                                                              \
        pthread_atfork(before_fork, after_fork, in_forked_child);                                  \
    }
