/* A set of reference-counted objects, in which equal ones are shared.
 *
 * Each object starts with a wfs_link. The set holds no reference of its own: an object leaves it
 * with its last one. Zero, with the lock initialised, is an empty set. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct wfs_link {
    struct wfs_link *next;
    uint64_t hash;
    uint64_t refs;
} wfs_link;

typedef struct wfs_set {
    pthread_mutex_t lock;
    wfs_link **buckets;
    size_t capacity;
    size_t count;
} wfs_set;

/* Called with the set's lock held. */
typedef bool (*wfs_same)(const void *member, void *fresh);

/* A new reference to the member that is the SAME as FRESH; if there is none (or SAME is NULL), to
 * FRESH, which becomes a member. NULL when memory runs out. FRESH has its hash set. */
void *wfs_set_intern(wfs_set *set, wfs_link *fresh, wfs_same same);
void wfs_set_ref(wfs_set *set, wfs_link *link);
/* Drops COUNT references; true if those were the last, and the caller now frees the object. */
bool wfs_set_unref(wfs_set *set, wfs_link *link, uint64_t count);
/* An array, which the caller frees, with a new reference to each of the COUNT members that are
 * WANTED. That is called with the set's lock held. None when memory runs out. */
void **wfs_set_select(wfs_set *set, bool (*wanted)(void *member), size_t *count);
/* Hands every member to DESTROY, whatever its references. Nothing else uses the set any more. */
void wfs_set_empty(wfs_set *set, void (*destroy)(void *member, void *context), void *context);
