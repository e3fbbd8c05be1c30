/* The hash table, against a plain array. */
#include "scratch.h"

#include <stdlib.h>

#include "base/hash.h"

#define KEYS 300

static void a_table_agrees_with_an_array(void **state)
{
    unsigned seed = 1;
    uint32_t keys[KEYS];
    uint32_t values[KEYS];
    wfs_table table = {0};
    for (uint32_t i = 0; i < KEYS; i++) {
        keys[i] = i;
        values[i] = WFS_ABSENT;
    }
    for (uint32_t step = 0; step < 20 * KEYS; step++) {
        size_t at = (size_t)rand_r(&seed) % KEYS;
        bool removes = values[at] != WFS_ABSENT && rand_r(&seed) % 3;
        if (removes)
            wfs_table_remove(&table, (const char *)&keys[at], sizeof(*keys));
        else
            assert_true(wfs_table_set(&table, (const char *)&keys[at], sizeof(*keys), step));
        values[at] = removes ? WFS_ABSENT : step;
        size_t count = 0;
        for (uint32_t i = 0; i < KEYS; i++) {
            assert_int_equal(wfs_table_get(&table, (const char *)&i, sizeof(i)), values[i]);
            count += values[i] != WFS_ABSENT;
        }
        assert_int_equal(table.count, count);
    }
    wfs_table_clear(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_table_agrees_with_an_array)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
