#include "core/pool.h"

#include <string.h>

#include "core/size.h"

/* Blocks double between these sizes, so that a tiny checkpoint stays tiny. */
#define FIRST_BLOCK 512
#define LARGEST_BLOCK (256 * WFS_KIB)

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
    *other = (wfs_pool){0};
}

void *wfs_pool_new(wfs_pool *pool, size_t size)
{
    uint64_t address = wfs_arena_array(&pool->newest, 1, size, 8);
    if (address || size > SIZE_MAX / 2)
        return wfs_pointer(address);

    size_t usual = wfs_min(wfs_max(pool->newest.capacity * 2, FIRST_BLOCK), LARGEST_BLOCK);
    bool alone = size > usual / 4;
    struct wfs_pool_block *block = calloc(1, sizeof(*block) + (alone ? size : usual));
    if (!block)
        return NULL;
    block->next = pool->blocks;
    pool->blocks = block;
    if (!alone)
        pool->newest =
            (wfs_arena){.base = (uintptr_t)block->bytes, .capacity = usual, .used = size};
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
