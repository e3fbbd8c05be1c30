/* How a copy to a GPU shares its bytes between mapping and staging. */
#include "scratch.h"

#include "backend/cuda/upload/balancer.h"
#include "base/size.h"

#define WINDOW (32 * WFS_MIB)
#define RING (64 * WFS_MIB)

/* Registers COUNT windows at RATE, beside PROCESSORS that could each stage 4 GB/s. */
static wfs_balancer going_on(wfs_balancer balancer, size_t count, double rate, size_t processors)
{
    double each = WINDOW / rate;
    for (size_t i = 1; i <= count; i++)
        wfs_balancer_note(&balancer, &(wfs_balancer_step){.now = (double)i * each,
                                                          .elapsed = each,
                                                          .sent = WINDOW,
                                                          .window = WINDOW,
                                                          .registering = each,
                                                          .blocked = each,
                                                          .is_link_idle = true,
                                                          .reader_rate = 4e9,
                                                          .processors = processors});
    return balancer;
}

static wfs_balancer after(size_t count, double rate, size_t processors)
{
    return going_on((wfs_balancer){0}, count, rate, processors);
}

static void mapping_pauses_only_where_staging_alone_is_faster(void **state)
{
    assert_true(after(100, 30e9, 4).paused_until == 0);
    assert_true(after(100, 12e9, 2).paused_until == 0);
    assert_true(after(100, 12e9, 16).paused_until > 0);
    assert_true(after(100, 15e9, 4).paused_until > 0);
    assert_true(after(100, 2e9, 2).paused_until > 0);
}

/* Stages alone at RATE for so many MILLISECONDS, from the time 0. */
static wfs_balancer staging(wfs_balancer balancer, size_t milliseconds, double rate)
{
    for (size_t i = 1; i <= milliseconds; i++)
        wfs_balancer_note_alone(&balancer, (double)i / 1e3, 1e-3, (uint64_t)(rate / 1e3));
    return balancer;
}

static wfs_balancer after_staging(size_t milliseconds, double rate)
{
    return staging((wfs_balancer){0}, milliseconds, rate);
}

static void a_pause_ends_once_staging_proves_slower_and_is_not_tried_again(void **state)
{
    wfs_balancer paused = after(100, 15e9, 4);
    wfs_balancer won = staging(paused, 100, 18e9);
    assert_true(wfs_balancer_is_paused(&won, 0.1, 4));
    wfs_balancer lost = staging(paused, 30, 12e9);
    assert_false(wfs_balancer_is_paused(&lost, 0.03, 4));
    assert_true(going_on(lost, 100, 15e9, 4).paused_until == 0);
}

static void a_slow_start_does_not_keep_mapping_paused(void **state)
{
    wfs_balancer paused = {.register_rate = 18e9, .shared_rate = 3e9, .paused_until = 1};
    wfs_balancer lost = staging(paused, 30, 7e9);
    assert_false(wfs_balancer_is_paused(&lost, 0.03, 2));
}

static void on_ample_processors_mapping_waits_until_staging_proves_slow(void **state)
{
    wfs_balancer fast = after_staging(100, 40e9);
    assert_true(wfs_balancer_is_paused(&fast, 0.1, 16));
    assert_false(wfs_balancer_is_paused(&fast, 0.1, 8));
    wfs_balancer starting = after_staging(10, 10e9);
    assert_true(wfs_balancer_is_paused(&starting, 0.01, 16));
    wfs_balancer slow = after_staging(100, 10e9);
    assert_false(wfs_balancer_is_paused(&slow, 0.1, 16));
    assert_true(wfs_balancer_is_paused(&slow, 1, 16));
}

static void what_staging_reached_counts_for_more_than_what_its_readers_promise(void **state)
{
    assert_true(after(100, 28e9, 16).paused_until > 0);
    assert_true(going_on(after_staging(30, 25e9), 100, 28e9, 16).paused_until == 0);
    assert_true(going_on(after_staging(30, 25e9), 100, 12e9, 16).paused_until > 0);
}

static void few_readers_get_a_small_ring(void **state)
{
    assert_in_range(wfs_balancer_ring(1, RING), 4 * WFS_MIB, RING / 4);
    assert_int_equal(wfs_balancer_ring(16, RING), RING);
}

static void a_hiccup_is_no_reason_to_pause_and_a_long_stall_pauses_for_long(void **state)
{
    assert_true(after(2, WINDOW, 16).paused_until == 0);
    assert_true(after(3, WINDOW, 16).paused_until > 30);
}

static void windows_grow_from_the_start_and_shrink_towards_the_end(void **state)
{
    wfs_balancer balancer = after(20, 30e9, 2);
    uint64_t sizes[200] = {0};
    size_t count = 0;
    for (uint64_t left = 4096 * WFS_MIB, size = 0; left; left = wfs_sub_sat(left, size)) {
        assert_true(count < COUNT(sizes));
        sizes[count++] = size = wfs_balancer_window(&balancer, size, left, 0, RING);
        assert_int_equal(size % (2 * WFS_MIB), 0);
    }
    assert_int_equal(sizes[0], 4 * WFS_MIB);
    assert_int_equal(sizes[1], 8 * WFS_MIB);
    assert_int_equal(sizes[count / 2], 128 * WFS_MIB);
    assert_int_equal(sizes[count - 1], 4 * WFS_MIB);
}

static void many_readers_need_short_registrations(void **state)
{
    wfs_balancer balancer = after(20, 30e9, 2);
    uint64_t beside_many = wfs_balancer_window(&balancer, 128 * WFS_MIB, UINT64_MAX, 8, RING);
    assert_in_range(beside_many, 16 * WFS_MIB, RING / 2);
    assert_true(wfs_balancer_backlog(&balancer, beside_many) > 2 * beside_many);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mapping_pauses_only_where_staging_alone_is_faster),
        cmocka_unit_test(a_pause_ends_once_staging_proves_slower_and_is_not_tried_again),
        cmocka_unit_test(a_slow_start_does_not_keep_mapping_paused),
        cmocka_unit_test(on_ample_processors_mapping_waits_until_staging_proves_slow),
        cmocka_unit_test(what_staging_reached_counts_for_more_than_what_its_readers_promise),
        cmocka_unit_test(few_readers_get_a_small_ring),
        cmocka_unit_test(a_hiccup_is_no_reason_to_pause_and_a_long_stall_pauses_for_long),
        cmocka_unit_test(windows_grow_from_the_start_and_shrink_towards_the_end),
        cmocka_unit_test(many_readers_need_short_registrations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
