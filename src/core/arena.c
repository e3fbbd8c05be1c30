#include "core/arena.h"

#include "core/pages.h"
#include "core/text.h"

static int take_host(void *context, uint64_t size, uint64_t *base, wfs_error *error)
{
    *base = (uintptr_t)wfs_pages_new(size);
    return *base ? 0 : wfs_fail(error, ENOMEM, "out of memory for %s", WFS_SIZE(size));
}

static void give_back_host(void *context, uint64_t base, uint64_t size)
{
    wfs_pages_free(wfs_pointer(base), size);
}

const wfs_provider wfs_host_provider = {.take = take_host, .give_back = give_back_host};

wfs_arena wfs_arena_measure(void)
{
    /* Sizes become file sizes and JSON numbers, which are signed. */
    return (wfs_arena){.capacity = INT64_MAX};
}

int wfs_arena_open(wfs_arena *arena, const wfs_provider *provider, uint64_t size, wfs_error *error)
{
    uint64_t base = 0;
    *arena = (wfs_arena){0};
    if (size)
        WFS_TRY(provider->take(provider->context, size, &base, error));
    *arena = (wfs_arena){.provider = *provider, .base = base, .capacity = size};
    return 0;
}

void wfs_arena_clear(wfs_arena *arena)
{
    if (arena->provider.give_back && arena->capacity)
        arena->provider.give_back(arena->provider.context, arena->base, arena->capacity);
    *arena = (wfs_arena){0};
}

static bool is_power_of_two(uint64_t value)
{
    return value && !(value & (value - 1));
}

static bool place(wfs_arena *arena, uint64_t count, uint64_t item_size, uint64_t alignment,
                  uint64_t *address)
{
    uint64_t size;
    if (!is_power_of_two(alignment) || __builtin_mul_overflow(count, item_size, &size))
        return false;
    uint64_t start = wfs_round_up(arena->base + arena->used, alignment) - arena->base;
    if (!wfs_within(start, size, arena->capacity))
        return false;
    arena->used = start + size;
    *address = arena->base + start;
    return true;
}

uint64_t wfs_arena_array(wfs_arena *arena, uint64_t count, uint64_t item_size, uint64_t alignment)
{
    uint64_t address = 0;
    arena->failed |= !place(arena, count, item_size, alignment, &address);
    return address;
}

wfs_tiles wfs_arena_tile(wfs_arena *arena, uint64_t rows, uint64_t row_size, uint64_t alignment)
{
    return wfs_arena_tiles(arena, 1, rows, row_size, alignment);
}

wfs_tiles wfs_arena_tiles(wfs_arena *arena, uint64_t count, uint64_t rows, uint64_t row_size,
                          uint64_t alignment)
{
    wfs_tiles tiles = {.pitch = is_power_of_two(alignment) ? wfs_round_up(row_size, alignment) : 0};
    if (!__builtin_mul_overflow(rows, tiles.pitch, &tiles.stride) &&
        place(arena, count, tiles.stride, alignment, &tiles.address))
        return tiles;
    arena->failed = true;
    return (wfs_tiles){0};
}
