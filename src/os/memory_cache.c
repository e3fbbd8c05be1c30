#include "os/memory_cache.h"

#include <assert.h>
#include <string.h>
#include <sys/queue.h>

#include "base/fork.h"
#include "base/hash.h"
#include "os/pages.h"

/* Every entry is charged at least this, which bounds their number. */
#define MIN_COST (64 * WFS_KIB)

/* From this size on, bytes have pages of their own, which go back to the system when dropped. */
#define OWN_PAGES (128 * WFS_KIB)

typedef struct full_key {
    const void *source;
    uint64_t part;
    char rest[WFS_MAX_CACHE_KEY];
} full_key;

struct wfs_cache_entry {
    full_key key;                     /* first, so that the table's pointer to it is the entry */
    TAILQ_ENTRY(wfs_cache_entry) age; /* while nobody uses it */
    size_t users;
    bool ready;
    size_t size;
    size_t cost;
    void *bytes;
    void (*clear)(void *bytes);
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    uint64_t cost;
    TAILQ_HEAD(, wfs_cache_entry) idle; /* oldest first */
    wfs_table table;
} cache = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0,
           TAILQ_HEAD_INITIALIZER(cache.idle)};

/* The condition still counts the parent's waiters, and a broadcast would wait for them. */
WFS_HOLD_ACROSS_FORK(&cache.lock, pthread_cond_init(&cache.filled, NULL))

static full_key key_of(const wfs_recipe *recipe)
{
    full_key key = {.source = recipe->source, .part = recipe->part};
    assert(recipe->key_length <= sizeof(key.rest));
    memcpy(key.rest, recipe->key, recipe->key_length);
    return key;
}

static wfs_cache_entry *find(const wfs_recipe *recipe)
{
    full_key key = key_of(recipe);
    return (wfs_cache_entry *)wfs_table_key(&cache.table, (const char *)&key, sizeof(key));
}

static void destroy(wfs_cache_entry *entry)
{
    wfs_table_remove(&cache.table, (const char *)&entry->key, sizeof(entry->key));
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
static void drop_idle(const void *source)
{
    wfs_cache_entry *next = TAILQ_FIRST(&cache.idle);
    while (next && (source || cache.cost > WFS_CACHE_BUDGET)) {
        wfs_cache_entry *entry = next;
        next = TAILQ_NEXT(entry, age);
        if (!source || entry->key.source == source) {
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
    entry = malloc(sizeof(*entry));
    if (!entry)
        return NULL;
    *entry = (wfs_cache_entry){.key = key_of(recipe),
                               .users = 1,
                               .size = recipe->size,
                               .cost = wfs_max(recipe->size + recipe->extra, MIN_COST),
                               .clear = recipe->clear};
    if (!wfs_table_set(&cache.table, (const char *)&entry->key, sizeof(entry->key), 0)) {
        free(entry);
        return NULL;
    }
    cache.cost += entry->cost;
    drop_idle(NULL);
    return entry;
}

static int fill(const wfs_recipe *recipe, wfs_cache_entry *entry, wfs_error *error)
{
    if (entry->size >= OWN_PAGES)
        entry->bytes = wfs_pages_new(entry->size);
    else
        entry->bytes = calloc(1, entry->size);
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
    assert(entry->users > 0);
    if (--entry->users == 0)
        TAILQ_INSERT_TAIL(&cache.idle, entry, age);
    drop_idle(NULL);
}

void wfs_cache_forget(const void *source)
{
    WFS_LOCK(&cache.lock);
    drop_idle(source);
}
