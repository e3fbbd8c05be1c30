/* The choice of the idle copies that give way. */
#include "scratch.h"

#include "service/resident/admission.h"

static void the_least_recently_used_go_and_no_more(void **state)
{
    static const struct {
        uint64_t needed;
        bool fits;
        size_t chosen;
    } cases[] = {{5, true, 0}, {6, true, 1}, {25, true, 1}, {26, true, 2}, {65, true, 3}, {66}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        wfs_victim idle[] = {{NULL, 10, 3.0}, {NULL, 20, 1.0}, {NULL, 30, 2.0}};
        size_t chosen;
        assert_int_equal(wfs_admit(cases[i].needed, 5, idle, COUNT(idle), &chosen), cases[i].fits);
        assert_true(!cases[i].fits || chosen == cases[i].chosen);
        assert_true(idle[0].bytes == 20 && idle[1].bytes == 30);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_least_recently_used_go_and_no_more)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
