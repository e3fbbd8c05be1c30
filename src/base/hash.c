#include "base/hash.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/size.h"

uint64_t wfs_hash_number(uint64_t seed, uint64_t number)
{
    /* The halves of a 128-bit product, folded: each output bit depends on every input bit, in a way
     * that depends on the seed. The constants are digits of the golden ratio and of pi. */
    uint64_t mixed = seed ^ number ^ 0x243f6a8885a308d3u;
    unsigned __int128 product = (unsigned __int128)mixed * 0x9e3779b97f4a7c15u;
    return ((uint64_t)(product >> 64) ^ (uint64_t)product) + seed;
}

uint64_t wfs_hash(uint64_t seed, const void *bytes, size_t length)
{
    uint64_t hash = seed;
    const unsigned char *at = bytes;
    uint64_t word;
    for (size_t words = length / 8; words; words--, at += 8) {
        memcpy(&word, at, 8);
        hash = wfs_hash_number(hash, le64toh(word));
    }
    word = 0;
    for (size_t i = 0; i < length % 8; i++)
        word |= (uint64_t)at[i] << 8 * i;
    if (length % 8)
        hash = wfs_hash_number(hash, word);
    return wfs_hash_number(hash, length);
}

uint64_t wfs_hash_string(uint64_t seed, const char *string)
{
    return wfs_hash(seed, string, strlen(string));
}

void wfs_table_clear(wfs_table *table)
{
    free(table->slots);
    *table = (wfs_table){0};
}

static struct wfs_table_slot *find(const wfs_table *table, const char *key, size_t length)
{
    for (size_t at = wfs_hash(table->seed, key, length);; at++) {
        struct wfs_table_slot *slot = &table->slots[at & (table->capacity - 1)];
        if (!slot->key || (slot->length == length && memcmp(slot->key, key, length) == 0))
            return slot;
    }
}

uint32_t wfs_table_get(const wfs_table *table, const char *key, size_t length)
{
    const struct wfs_table_slot *slot = table->count ? find(table, key, length) : NULL;
    return slot && slot->key ? slot->value : WFS_ABSENT;
}

const char *wfs_table_key(const wfs_table *table, const char *key, size_t length)
{
    return table->count ? find(table, key, length)->key : NULL;
}

/* The keys behind it may have been pushed past its slot, so each is placed again. */
void wfs_table_remove(wfs_table *table, const char *key, size_t length)
{
    size_t at = (size_t)(find(table, key, length) - table->slots);
    table->slots[at].key = NULL;
    table->count--;
    while (table->slots[at = (at + 1) & (table->capacity - 1)].key) {
        struct wfs_table_slot moved = table->slots[at];
        table->slots[at].key = NULL;
        *find(table, moved.key, moved.length) = moved;
    }
}

bool wfs_table_reserve(wfs_table *table, size_t count)
{
    if (count <= table->capacity / 2)
        return true;
    wfs_table grown = {.capacity = 16, .count = table->count};
    while (count > grown.capacity / 2)
        grown.capacity *= 2;
    grown.slots = calloc(grown.capacity, sizeof(*grown.slots));
    if (!grown.slots)
        return false;
    /* A seed that a file's author cannot know keeps chosen names from colliding. */
    if (getrandom(&grown.seed, sizeof(grown.seed), GRND_NONBLOCK) < 0)
        grown.seed = (uintptr_t)grown.slots;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].key)
            *find(&grown, table->slots[i].key, table->slots[i].length) = table->slots[i];
    free(table->slots);
    *table = grown;
    return true;
}

uint32_t wfs_table_add(wfs_table *table, const char *key, size_t length, uint32_t value)
{
    struct wfs_table_slot *slot = find(table, key, length);
    if (!slot->key) {
        *slot = (struct wfs_table_slot){key, (uint32_t)length, value};
        table->count++;
    }
    return slot->value;
}

bool wfs_table_set(wfs_table *table, const char *key, size_t length, uint32_t value)
{
    if (!wfs_table_reserve(table, table->count + 1) && !wfs_table_key(table, key, length))
        return false;
    struct wfs_table_slot *slot = find(table, key, length);
    table->count += !slot->key;
    *slot = (struct wfs_table_slot){key, (uint32_t)length, value};
    return true;
}
