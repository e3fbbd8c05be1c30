#include "fs/intern.h"

#include "core/cleanup.h"
#include "core/size.h"

static wfs_link **bucket(const wfs_set *set, uint64_t hash)
{
    return &set->buckets[hash & (set->capacity - 1)];
}

static void push(wfs_set *set, wfs_link *link)
{
    link->next = *bucket(set, link->hash);
    *bucket(set, link->hash) = link;
}

/* If this fails, the chains just get longer. */
static void grow(wfs_set *set)
{
    size_t capacity = wfs_max(set->capacity * 2, 64);
    wfs_link **buckets = calloc(capacity, sizeof(wfs_link *));
    if (!buckets)
        return;
    WFS_AUTOFREE wfs_link **old = set->buckets;
    size_t old_capacity = set->capacity;
    set->buckets = buckets;
    set->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++) {
        for (wfs_link *link = old[i], *next; link; link = next) {
            next = link->next;
            push(set, link);
        }
    }
}

void *wfs_set_intern(wfs_set *set, wfs_link *fresh, wfs_same same)
{
    WFS_LOCK(&set->lock);
    if (set->count >= set->capacity)
        grow(set);
    if (!set->capacity)
        return NULL;
    for (wfs_link *link = *bucket(set, fresh->hash); link && same; link = link->next) {
        if (link->hash == fresh->hash && same(link, fresh)) {
            link->refs++;
            return link;
        }
    }
    fresh->refs = 1;
    push(set, fresh);
    set->count++;
    return fresh;
}

void wfs_set_ref(wfs_set *set, wfs_link *link)
{
    WFS_LOCK(&set->lock);
    link->refs++;
}

bool wfs_set_unref(wfs_set *set, wfs_link *link, uint64_t count)
{
    WFS_LOCK(&set->lock);
    link->refs -= count;
    if (link->refs)
        return false;
    wfs_link **place = bucket(set, link->hash);
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    set->count--;
    return true;
}

void **wfs_set_select(wfs_set *set, bool (*wanted)(void *member), size_t *count)
{
    WFS_LOCK(&set->lock);
    void **members = calloc(set->count + 1, sizeof(*members));
    *count = 0;
    for (size_t i = 0; members && i < set->capacity; i++) {
        for (wfs_link *link = set->buckets[i]; link; link = link->next) {
            if (wanted(link)) {
                link->refs++;
                members[(*count)++] = link;
            }
        }
    }
    return members;
}

void wfs_set_empty(wfs_set *set, void (*destroy)(void *member, void *context), void *context)
{
    for (size_t i = 0; i < set->capacity; i++) {
        while (set->buckets[i]) {
            wfs_link *link = set->buckets[i];
            set->buckets[i] = link->next;
            destroy(link, context);
        }
    }
    free(WFS_STEAL(set->buckets));
    set->capacity = set->count = 0;
}
