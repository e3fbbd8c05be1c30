/* The hash table, against a plain array. */
#include "scratch.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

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

/* Checkpoints' versions are made of it, and a client compares its own with a daemon's. */
static void the_hash_is_of_little_endian_words_and_the_length(void **state)
{
    const char text[] = "\xff\x80 a name of some length";
    for (size_t length = 0; length < sizeof(text); length++) {
        uint64_t expected = 7;
        for (size_t at = 0; at < length; at += 8) {
            uint64_t word = 0;
            memcpy(&word, text + at, length - at < 8 ? length - at : 8);
            expected = wfs_hash_number(expected, le64toh(word));
        }
        assert_int_equal(wfs_hash(7, text, length), wfs_hash_number(expected, length));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_agrees_with_an_array),
        cmocka_unit_test(the_hash_is_of_little_endian_words_and_the_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
