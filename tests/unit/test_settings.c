/* The options that the daemon and the library share. */
#include "scratch.h"

#include "base/size.h"
#include "layout/settings.h"

static void every_option_is_applied(void **state)
{
    wfs_settings s;
    assert_int_equal(wfs_settings_init(&s, NULL), 0);
    assert_true(s.copy == WFS_PATH_AUTO && s.io == WFS_IO_AUTO && !s.pin && s.host_limit > 0);
    assert_int_equal(wfs_settings_apply_list(&s,
                                             "gpu_limit=60G,host_limit=1.5mib,keep=0.5,pin,"
                                             "copy=mapped,io=direct,threads=3,numa=mirror",
                                             NULL),
                     0);
    assert_int_equal(s.gpu_limit, 60 * WFS_GIB);
    assert_int_equal(s.host_limit, 1536 * WFS_KIB);
    assert_true(s.keep == 0.5 && s.pin);
    assert_int_equal(s.copy, WFS_PATH_MAPPED);
    assert_int_equal(s.io, WFS_IO_DIRECT);
    assert_int_equal(s.threads, 3);
    assert_int_equal(s.numa.strategy, WFS_NUMA_MIRROR);
}

static void a_bad_value_says_what_to_give(void **state)
{
    static const char *const cases[][2] = {
        {"gpu_limit", "give a size"},
        {"gpu_limit=-1", "give a size"},
        {"gpu_limit=1X", "give a size"},
        {"host_limit=99999999T", "give a size"},
        {"keep=nan", "seconds"},
        {"keep=1,5", "5: no such option"},
        {"pin=no", "takes no value"},
        {"copy=stage", "auto|staged|mapped"},
        {"threads=0", "from 1 to"},
        {"threads=1.5", "from 1 to"},
        {"pinned", "pinned: no such option"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        wfs_settings settings = {0};
        wfs_error error;
        assert_int_equal(wfs_settings_apply_list(&settings, cases[i][0], &error), -EINVAL);
        assert_error(&error, EINVAL, cases[i][1]);
    }
    assert_int_equal(wfs_settings_apply(&(wfs_settings){0}, "allow_other", NULL), 1);
}

static void tuning_one_path_leaves_the_other_alone(void **state)
{
    wfs_settings settings;
    wfs_error error;
    setenv("WEIGHTFS_TUNING", "staged_chunk=512K", 1);
    assert_int_equal(wfs_settings_init(&settings, &error), 0);
    assert_int_equal(settings.tuning.staged_chunk, 512 * WFS_KIB);
    assert_int_equal(settings.tuning.mapped_chunk, 0);
    setenv("WEIGHTFS_TUNING", "mapped_chunk=1000", 1);
    assert_int_equal(wfs_settings_init(&settings, &error), -EINVAL);
    assert_error(&error, EINVAL, "a multiple of 64K");
    unsetenv("WEIGHTFS_TUNING");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_option_is_applied),
        cmocka_unit_test(a_bad_value_says_what_to_give),
        cmocka_unit_test(tuning_one_path_leaves_the_other_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
