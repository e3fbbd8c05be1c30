/* The order in which announced blocks are fetched. No thread runs: the tests take the runs. */
#include "scratch.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "source/cache/blocks.h"
#include "source/cache/object.h"
#include "source/cache/storing.h"

#define FILES 3
#define BLOCKS 6

static wfs_object *files[FILES];

/* Each file is announced whole, and a run is one block. */
static void announce_files(uint64_t cache_limit)
{
    static unsigned made;
    WFS_AUTOFREE char *here = getcwd(NULL, 0);
    setenv("XDG_CACHE_HOME", here, 1);
    wfs_remote_settings settings = {.cache_limit = cache_limit, .connections = 32};
    for (size_t i = 0; i < FILES; i++) {
        wfs_object_origin origin = {"file", .size = BLOCKS * WFS_BLOCK_SIZE,
                                    .longest_run = WFS_BLOCK_SIZE};
        snprintf(origin.identity.text, sizeof(origin.identity.text), "%064u", made++);
        files[i] = wfs_object_new(&origin, &settings, NULL);
        assert_int_equal(wfs_object_open(files[i], NULL), 0);
        wfs_blocks_announce(files[i], 0, BLOCKS);
    }
}

static int free_files(void **state)
{
    for (wfs_run *run; (run = TAILQ_FIRST(&wfs_blocks.runs));)
        wfs_run_drop(run, 0);
    for (size_t i = 0; i < FILES; i++) {
        files[i]->fetchers = 0;
        wfs_object_close(files[i]);
        wfs_object_free(files[i]);
    }
    return 0;
}

static wfs_run *take(unsigned most_runs)
{
    wfs_run *run = wfs_run_next(most_runs);
    assert_non_null(run);
    run->state = WFS_RUN_ACTIVE;
    run->object->fetchers++;
    return run;
}

/* ORDER has the number of each run's file. */
static void expect(unsigned most_runs, const char *order)
{
    for (; *order; order++)
        assert_ptr_equal(take(most_runs)->object, files[*order - '0']);
}

static void files_come_in_order_while_their_writers_keep_up(void **state)
{
    announce_files(WFS_GIB);
    expect(UINT_MAX, "000000111111222222");
    assert_null(wfs_run_next(UINT_MAX));
}

static void a_busy_file_lets_later_ones_go_first(void **state)
{
    announce_files(WFS_GIB);
    expect(2, "001122012");
    files[0]->fetchers = 0;
    expect(2, "00");
}

static void nothing_is_fetched_early_without_a_cache(void **state)
{
    announce_files(0);
    expect(2, "000000111111222222");
}

static void an_early_run_that_cannot_be_stored_holds_up_no_other(void **state)
{
    announce_files(1);
    wfs_run *runs[] = {take(1), take(1)};
    WFS_LOCK(&wfs_blocks.lock);
    for (size_t i = 0; i < COUNT(runs); i++) {
        runs[i]->arrived = runs[i]->count;
        wfs_storing_add(runs[i]);
        wfs_storing_work();
        assert_int_equal(runs[i]->state, WFS_RUN_KEPT);
    }
    assert_int_equal(runs[0]->unread, 1);
    assert_int_equal(runs[1]->unread, 0);
    expect(1, "000001");
}

static void each_file_has_a_writer_of_its_own(void **state)
{
    announce_files(1);
    wfs_run *runs[] = {take(1), take(1)};
    WFS_LOCK(&wfs_blocks.lock);
    files[0]->write_began = 1;
    for (size_t i = 0; i < COUNT(runs); i++) {
        runs[i]->arrived = runs[i]->count;
        wfs_storing_add(runs[i]);
        assert_int_equal(wfs_storing_is_due(), runs[i]->object != files[0]);
    }
    wfs_storing_forget();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(files_come_in_order_while_their_writers_keep_up, free_files),
        cmocka_unit_test_teardown(a_busy_file_lets_later_ones_go_first, free_files),
        cmocka_unit_test_teardown(nothing_is_fetched_early_without_a_cache, free_files),
        cmocka_unit_test_teardown(an_early_run_that_cannot_be_stored_holds_up_no_other, free_files),
        cmocka_unit_test_teardown(each_file_has_a_writer_of_its_own, free_files),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
