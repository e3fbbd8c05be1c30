#include "base/pool.h"

#include <string.h>

#include "base/size.h"

/* Blocks double between these sizes, so that a tiny checkpoint stays tiny. */
#define FIRST_BLOCK 512
#define MAX_BLOCK (256 * WFS_KIB)

struct wfs_pool_block {
    struct wfs_pool_block *next;
    char bytes[];
};

void wfs_pool_clear(wfs_pool *pool)
{
    while (pool->blocks) {
        struct wfs_pool_block *next = pool->blocks->next;
        free(pool->blocks);
        pool->blocks = next;
    }
    *pool = (wfs_pool){0};
}

void wfs_pool_absorb(wfs_pool *pool, wfs_pool *other)
{
    struct wfs_pool_block **end = &other->blocks;
    while (*end)
        end = &(*end)->next;
    *end = pool->blocks;
    pool->blocks = other->blocks;
    pool->size += other->size;
    *other = (wfs_pool){0};
}

void *wfs_pool_new(wfs_pool *pool, size_t size)
{
    if (size > SIZE_MAX / 2)
        return NULL;
    size = wfs_round_up(size, 8);
    if (pool->next && size <= pool->left) {
        pool->left -= size;
        return (pool->next += size) - size;
    }
    size_t usual = wfs_min(wfs_max(pool->usual * 2, FIRST_BLOCK), MAX_BLOCK);
    bool alone = size > usual / 4;
    struct wfs_pool_block *block = calloc(1, sizeof(*block) + (alone ? size : usual));
    if (!block)
        return NULL;
    block->next = pool->blocks;
    pool->blocks = block;
    pool->size += alone ? size : usual;
    if (!alone) {
        pool->next = block->bytes + size;
        pool->left = usual - size;
        pool->usual = usual;
    }
    return block->bytes;
}

void *wfs_pool_copy(wfs_pool *pool, const void *bytes, size_t size)
{
    void *copy = wfs_pool_new(pool, size + 1);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

char *wfs_pool_string(wfs_pool *pool, const char *string)
{
    return wfs_pool_copy(pool, string, strlen(string));
}
