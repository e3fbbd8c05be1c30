/* Ownership by scope and by count, so that an error path is a plain return. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

static inline void wfs_cleanup_free(void *pointer)
{
    free(*(void **)pointer);
}

static inline void wfs_cleanup_close(const int *fd)
{
    if (*fd >= 0)
        close(*fd);
}

static inline void wfs_cleanup_unlock(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

#define WFS_AUTOFREE __attribute__((cleanup(wfs_cleanup_free)))
#define WFS_AUTOCLOSE __attribute__((cleanup(wfs_cleanup_close)))

/* WFS_AUTO(T) declares a T on which T_clear runs at the end of the scope. */
#define WFS_AUTO(type) __attribute__((cleanup(type##_clear))) type

/* WFS_AUTOPTR(T) declares a T * that is released as WFS_DEFINE_AUTOPTR said, unless it is NULL. */
#define WFS_AUTOPTR(type) __attribute__((cleanup(type##_autoptr))) type *
#define WFS_DEFINE_AUTOPTR(type, release)                                                          \
    static inline void type##_autoptr(type **pointer)                                              \
    {                                                                                              \
        if (*pointer)                                                                              \
            release(*pointer);                                                                     \
    }

/* Holds MUTEX until the end of the scope. */
#define WFS_LOCK(mutex)                                                                            \
    __attribute__((cleanup(wfs_cleanup_unlock), unused)) pthread_mutex_t *locked_ = (mutex);       \
    pthread_mutex_lock(locked_)

/* Moves the pointer out of a variable, which then releases nothing. */
#define WFS_STEAL(variable)                                                                        \
    ({                                                                                             \
        __typeof__(variable) stolen_ = (variable);                                                 \
        (variable) = NULL;                                                                         \
        stolen_;                                                                                   \
    })

static inline int wfs_steal_fd(int *fd)
{
    int stolen = *fd;
    *fd = -1;
    return stolen;
}

typedef atomic_size_t wfs_refs;

static inline void wfs_refs_take(wfs_refs *refs)
{
    atomic_fetch_add_explicit(refs, 1, memory_order_relaxed);
}

/* True for the last reference. */
static inline bool wfs_refs_drop(wfs_refs *refs)
{
    return atomic_fetch_sub_explicit(refs, 1, memory_order_acq_rel) == 1;
}
