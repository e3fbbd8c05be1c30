/* Many small things with one lifetime, such as a checkpoint's names. Zero is an empty pool. */
#pragma once

#include <stddef.h>

#include "base/size.h"

typedef struct wfs_pool {
    struct wfs_pool_block *blocks;
    char *next; /* in the newest block of the usual size */
    size_t left;
    size_t usual;
    size_t size; /* of all the blocks */
} wfs_pool;

void wfs_pool_clear(wfs_pool *pool);
/* Moves all that OTHER owns into POOL. Nothing changes its address. */
void wfs_pool_absorb(wfs_pool *pool, wfs_pool *other);
/* Each result belongs to the pool, and is NULL when memory runs out. */
void *wfs_pool_new(wfs_pool *pool, size_t size);                     /* zeroed, aligned to 8 */
void *wfs_pool_copy(wfs_pool *pool, const void *bytes, size_t size); /* with a NUL after it */
char *wfs_pool_string(wfs_pool *pool, const char *string);
