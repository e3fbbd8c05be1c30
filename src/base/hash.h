/* A 64-bit hash, and a table from byte strings to numbers.
 *
 * Inode numbers and ~HASH names come from wfs_hash, so its results must never change. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint64_t wfs_hash(uint64_t seed, const void *bytes, size_t length);
uint64_t wfs_hash_string(uint64_t seed, const char *string);
uint64_t wfs_hash_number(uint64_t seed, uint64_t number);

struct wfs_table_slot {
    const char *key; /* NULL if it is free */
    uint32_t length;
    uint32_t value;
};

/* The table borrows its keys, each shorter than 4 GiB. Zero is an empty table. */
typedef struct wfs_table {
    struct wfs_table_slot *slots;
    size_t capacity;
    size_t count;
    uint64_t seed;
} wfs_table;

#define WFS_ABSENT UINT32_MAX

void wfs_table_clear(wfs_table *table);
/* The value of KEY, or WFS_ABSENT. */
uint32_t wfs_table_get(const wfs_table *table, const char *key, size_t length);
/* The table's own pointer to a key that equals KEY, or NULL. */
const char *wfs_table_key(const wfs_table *table, const char *key, size_t length);
/* KEY is in the table. */
void wfs_table_remove(wfs_table *table, const char *key, size_t length);
/* Makes room for COUNT keys in all. False when memory runs out. */
bool wfs_table_reserve(wfs_table *table, size_t count);
/* Adds KEY, for which there is room, unless an equal one is there. Returns the value that stands.
 */
uint32_t wfs_table_add(wfs_table *table, const char *key, size_t length, uint32_t value);
/* Adds KEY, or replaces an equal one and its value. False when adding runs out of memory. */
bool wfs_table_set(wfs_table *table, const char *key, size_t length, uint32_t value);
