/* A lock that may be held across a request: waiting for it can be interrupted, and a forked child
 * finds it free. So what it guards must be usable at every moment. Zero is unlocked. */
#pragma once

#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "source/interrupt.h"

/* Its owner's process id. Any other id was inherited, and the thread that had it was not. */
typedef atomic_int wfs_request_lock;

static inline int wfs_request_lock_take(wfs_request_lock *lock, const char *name, wfs_error *error)
{
    int self = getpid();
    while (atomic_exchange(lock, self) == self) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, name);
        wfs_sleep(0.001);
    }
    return 0;
}

static inline void wfs_request_lock_release(wfs_request_lock *lock)
{
    atomic_store(lock, 0);
}
