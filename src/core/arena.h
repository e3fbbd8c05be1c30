/* A bump allocator over one block of any kind of memory.
 *
 * The arena never touches the block, so it may be device memory, or no memory at all: run the same
 * calls over wfs_arena_measure() first, and `used` is the size to ask the provider for. A request
 * that overflows or does not fit sets `failed`, returns 0 and takes nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/error.h"

typedef struct wfs_provider {
    int (*take)(void *context, uint64_t size, uint64_t *base, wfs_error *error);
    void (*give_back)(void *context, uint64_t base, uint64_t size);
    void *context; /* borrowed for the life of the arena */
} wfs_provider;

/* Zeroed host pages. */
extern const wfs_provider wfs_host_provider;

typedef struct wfs_arena {
    wfs_provider provider;
    uint64_t base;
    uint64_t capacity;
    uint64_t used;
    bool failed;
} wfs_arena;

/* COUNT tiles STRIDE apart, each of rows PITCH apart. */
typedef struct wfs_tiles {
    uint64_t address;
    uint64_t pitch;
    uint64_t stride;
} wfs_tiles;

/* An arena with base 0 and no memory, whose addresses are therefore offsets. */
wfs_arena wfs_arena_measure(void);
int wfs_arena_open(wfs_arena *arena, const wfs_provider *provider, uint64_t size, wfs_error *error);
void wfs_arena_clear(wfs_arena *arena);

/* ALIGNMENT is a power of two, and applies to every array, row and tile. */
uint64_t wfs_arena_array(wfs_arena *arena, uint64_t count, uint64_t item_size, uint64_t alignment);
wfs_tiles wfs_arena_tile(wfs_arena *arena, uint64_t rows, uint64_t row_size, uint64_t alignment);
wfs_tiles wfs_arena_tiles(wfs_arena *arena, uint64_t count, uint64_t rows, uint64_t row_size,
                          uint64_t alignment);

/* An address in host memory, as a pointer. */
static inline void *wfs_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
}
