/* A set of reference-counted objects, in which equal ones are shared.
 *
 * Each object starts with a wfs_link. The set holds no reference of its own: an object leaves it
 * with its last one. Zero, with the lock initialised, is an empty set. */
#pragma once

#include <pthread.h>

#include "base/hash.h"

typedef struct wfs_link {
    uint64_t hash;
    struct wfs_link *next; /* with the same hash */
    uint64_t refs;
} wfs_link;

typedef struct wfs_set {
    pthread_mutex_t lock;
    wfs_table table;
} wfs_set;

/* Called with the set's lock held. */
typedef bool (*wfs_same)(const void *member, void *fresh);

/* A new reference to the member that is the SAME as FRESH; if there is none (or SAME is NULL), to
 * FRESH, which becomes a member. NULL when memory runs out. FRESH has its hash set. */
void *wfs_set_intern(wfs_set *set, wfs_link *fresh, wfs_same same);
void wfs_set_ref(wfs_set *set, wfs_link *link);
/* Drops COUNT references; true if those were the last, and the caller now frees the object. */
bool wfs_set_unref(wfs_set *set, wfs_link *link, uint64_t count);
/* The caller holds the lock, or nothing else uses the set any more. VISIT may free the member only
 * in that case, and the table is then to be cleared. */
void wfs_set_each(wfs_set *set, void (*visit)(void *member, void *context), void *context);
