#include "core/decode/cache.h"

#include <string.h>
#include <sys/queue.h>

#include "core/fork.h"
#include "core/hash.h"
#include "core/pages.h"

/* Every entry is charged at least this, which bounds their number and so the length of a chain. */
#define LEAST_COST (64 * WFS_KIB)
#define BUCKETS (WFS_CACHE_BUDGET / LEAST_COST)

/* From this size on, bytes have pages of their own, which go back to the system when dropped. */
#define OWN_PAGES (128 * WFS_KIB)

struct wfs_cache_entry {
    LIST_ENTRY(wfs_cache_entry) chain;
    TAILQ_ENTRY(wfs_cache_entry) age; /* while nobody uses it */
    const wfs_source *source;
    uint64_t part;
    size_t users;
    bool ready;
    size_t size;
    size_t cost;
    void *bytes;
    void (*clear)(void *bytes);
    size_t key_length;
    char key[];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    uint64_t cost;
    TAILQ_HEAD(, wfs_cache_entry) idle; /* oldest first */
    LIST_HEAD(, wfs_cache_entry) buckets[BUCKETS];
} cache = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0,
           TAILQ_HEAD_INITIALIZER(cache.idle)};

/* The condition still counts the parent's waiters, and a broadcast would wait for them. */
WFS_HOLD_ACROSS_FORK(&cache.lock, pthread_cond_init(&cache.filled, NULL))

static size_t bucket_of(const wfs_recipe *recipe)
{
    uint64_t seed = wfs_hash_number((uintptr_t)recipe->source, recipe->part);
    return wfs_hash(seed, recipe->key, recipe->key_length) % BUCKETS;
}

static wfs_cache_entry *find(const wfs_recipe *recipe)
{
    wfs_cache_entry *entry = LIST_FIRST(&cache.buckets[bucket_of(recipe)]);
    while (entry && (entry->source != recipe->source || entry->part != recipe->part ||
                     entry->key_length != recipe->key_length ||
                     memcmp(entry->key, recipe->key, recipe->key_length) != 0))
        entry = LIST_NEXT(entry, chain);
    return entry;
}

static void destroy(wfs_cache_entry *entry)
{
    LIST_REMOVE(entry, chain);
    cache.cost -= entry->cost;
    if (entry->bytes && entry->clear)
        entry->clear(entry->bytes);
    if (entry->size >= OWN_PAGES)
        wfs_pages_free(entry->bytes, entry->size);
    else
        free(entry->bytes);
    free(entry);
}

/* Drops idle entries: those of SOURCE, or if that is NULL the oldest, until the budget is kept. */
static void drop_idle(const wfs_source *source)
{
    wfs_cache_entry *next = TAILQ_FIRST(&cache.idle);
    while (next && (source || cache.cost > WFS_CACHE_BUDGET)) {
        wfs_cache_entry *entry = next;
        next = TAILQ_NEXT(entry, age);
        if (!source || entry->source == source) {
            TAILQ_REMOVE(&cache.idle, entry, age);
            destroy(entry);
        }
    }
}

/* A ready entry, or a new one for the caller to fill, or NULL when memory runs out. */
static wfs_cache_entry *claim(const wfs_recipe *recipe)
{
    WFS_LOCK(&cache.lock);
    wfs_cache_entry *entry;
    while ((entry = find(recipe)) && !entry->ready)
        pthread_cond_wait(&cache.filled, &cache.lock);
    if (entry) {
        if (entry->users++ == 0)
            TAILQ_REMOVE(&cache.idle, entry, age);
        return entry;
    }
    entry = malloc(sizeof(*entry) + recipe->key_length);
    if (!entry)
        return NULL;
    *entry = (wfs_cache_entry){.source = recipe->source,
                               .part = recipe->part,
                               .users = 1,
                               .size = recipe->size,
                               .cost = wfs_max(recipe->size + recipe->extra, LEAST_COST),
                               .clear = recipe->clear,
                               .key_length = recipe->key_length};
    memcpy(entry->key, recipe->key, recipe->key_length);
    LIST_INSERT_HEAD(&cache.buckets[bucket_of(recipe)], entry, chain);
    cache.cost += entry->cost;
    drop_idle(NULL);
    return entry;
}

static int fill(const wfs_recipe *recipe, wfs_cache_entry *entry, wfs_error *error)
{
    entry->bytes = entry->size >= OWN_PAGES ? wfs_pages_new(entry->size) : calloc(1, entry->size);
    int result = entry->bytes ? 0 : wfs_fail_memory(error);
    if (result == 0 && recipe->fill)
        result = recipe->fill(recipe->context, entry->bytes, error);

    WFS_LOCK(&cache.lock);
    if (result < 0)
        destroy(entry);
    else
        entry->ready = true;
    pthread_cond_broadcast(&cache.filled);
    return result;
}

int wfs_cache_get(const wfs_recipe *recipe, wfs_cache_entry **entry, wfs_error *error)
{
    wfs_cache_entry *claimed = claim(recipe);
    if (!claimed)
        return wfs_fail_memory(error);
    if (!claimed->ready)
        WFS_TRY(fill(recipe, claimed, error));
    *entry = claimed;
    return 0;
}

bool wfs_cache_has(const wfs_recipe *recipe)
{
    WFS_LOCK(&cache.lock);
    return find(recipe) != NULL;
}

void *wfs_cache_bytes(wfs_cache_entry *entry)
{
    return entry->bytes;
}

void wfs_cache_release(wfs_cache_entry *entry)
{
    WFS_LOCK(&cache.lock);
    if (--entry->users == 0)
        TAILQ_INSERT_TAIL(&cache.idle, entry, age);
    drop_idle(NULL);
}

void wfs_cache_forget(const wfs_source *source)
{
    WFS_LOCK(&cache.lock);
    drop_idle(source);
}
