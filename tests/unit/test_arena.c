/* The arena: alignment, tiles, overflow, and measuring before allocating. */
#include "scratch.h"

#include "core/arena.h"
#include "core/cleanup.h"

static void arrays_are_aligned_and_follow_each_other(void **state)
{
    wfs_arena arena = wfs_arena_measure();
    assert_int_equal(wfs_arena_array(&arena, 3, 1, 256), 0);
    assert_int_equal(wfs_arena_array(&arena, 5, 4, 256), 256);
    assert_int_equal(wfs_arena_array(&arena, 1, 8, 8), 280);
    assert_int_equal(arena.used, 288);
    assert_false(arena.failed);
}

static void every_row_of_every_tile_is_aligned(void **state)
{
    wfs_arena arena = wfs_arena_measure();
    wfs_arena_array(&arena, 1, 1, 1);
    wfs_tiles tile = wfs_arena_tile(&arena, 3, 100, 64);
    assert_int_equal(tile.address, 64);
    assert_int_equal(tile.pitch, 128);
    wfs_tiles tiles = wfs_arena_tiles(&arena, 4, 2, 33, 32);
    assert_int_equal(tiles.address, 64 + 3 * 128);
    assert_int_equal(tiles.pitch, 64);
    assert_int_equal(tiles.stride, 128);
    assert_int_equal(arena.used, tiles.address + 4 * 128);
}

static void a_request_that_overflows_takes_nothing(void **state)
{
    static const uint64_t requests[][3] = {
        {UINT64_MAX, 1, 2}, {1, UINT64_MAX, 2}, {1, 1, UINT64_MAX}, {1u << 22, 1u << 22, 1u << 22}};
    for (size_t i = 0; i < COUNT(requests); i++) {
        wfs_arena arena = wfs_arena_measure();
        wfs_arena_array(&arena, 1, 1, 1);
        const uint64_t *r = requests[i];
        assert_int_equal(wfs_arena_tiles(&arena, r[0], r[1], r[2], 16).address, 0);
        assert_true(arena.failed);
        assert_int_equal(arena.used, 1);
    }
}

static uint64_t carve(wfs_arena *arena)
{
    wfs_arena_array(arena, 7, 3, 4);
    return wfs_arena_tiles(arena, 2, 5, 1000, 512).address;
}

static void the_measured_size_fits_exactly(void **state)
{
    wfs_arena measure = wfs_arena_measure();
    uint64_t offset = carve(&measure);
    WFS_AUTO(wfs_arena) arena = {0};
    assert_int_equal(wfs_arena_open(&arena, &wfs_host_provider, measure.used, NULL), 0);
    assert_int_equal(carve(&arena), arena.base + offset);
    assert_false(arena.failed);
    assert_int_equal(*(char *)wfs_pointer(arena.base + arena.used - 1), 0);
    assert_int_equal(wfs_arena_array(&arena, 1, 1, 1), 0);
    assert_true(arena.failed);
}

/* A device's address, which would fault if the arena touched it. CONTEXT counts the bytes lent. */
static int lend(void *context, uint64_t size, uint64_t *base, wfs_error *error)
{
    if (size > 4096)
        return wfs_fail(error, ENOMEM, "the device is full");
    *(uint64_t *)context += size;
    *base = 0x1010;
    return 0;
}

static void take_back(void *context, uint64_t base, uint64_t size)
{
    assert_int_equal(base, 0x1010);
    *(uint64_t *)context -= size;
}

static void a_provider_gets_back_what_it_lent(void **state)
{
    uint64_t lent = 0;
    wfs_provider provider = {lend, take_back, &lent};
    wfs_arena arena = {0};
    wfs_error error;
    assert_int_equal(wfs_arena_open(&arena, &provider, 5000, &error), -ENOMEM);
    assert_error(&error, ENOMEM, "the device is full");
    assert_int_equal(wfs_arena_open(&arena, &provider, 1024, &error), 0);
    assert_int_equal(lent, 1024);
    assert_int_equal(wfs_arena_array(&arena, 1, 1, 256), 0x1100);
    wfs_arena_clear(&arena);
    assert_int_equal(lent, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arrays_are_aligned_and_follow_each_other),
        cmocka_unit_test(every_row_of_every_tile_is_aligned),
        cmocka_unit_test(a_request_that_overflows_takes_nothing),
        cmocka_unit_test(the_measured_size_fits_exactly),
        cmocka_unit_test(a_provider_gets_back_what_it_lent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
