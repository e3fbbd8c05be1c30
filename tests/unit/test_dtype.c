/* Dtypes: their names, and the size of a shape. */
#include "scratch.h"

#include <errno.h>
#include <string.h>

#include "decode/dtype.h"

static wfs_dtype find(const char *name)
{
    return wfs_dtype_find(name, strlen(name));
}

static void every_dtype_is_found_by_exactly_its_name(void **state)
{
    for (wfs_dtype dtype = WFS_DTYPE_UNKNOWN + 1; dtype < WFS_DTYPE_COUNT; dtype++)
        assert_int_equal(find(wfs_dtype_describe(dtype)->name), dtype);
    static const char *const strangers[] = {"", "f32", "F3", "F320", "F8"};
    for (size_t i = 0; i < COUNT(strangers); i++)
        assert_int_equal(find(strangers[i]), WFS_DTYPE_UNKNOWN);
    assert_int_equal(wfs_dtype_find("F32\0", 4), WFS_DTYPE_UNKNOWN);
    assert_true(wfs_dtype_in_safetensors(WFS_DTYPE_U64));
    assert_false(wfs_dtype_in_safetensors(WFS_DTYPE_C128));
    assert_false(wfs_dtype_in_safetensors(WFS_DTYPE_UNKNOWN));
}

static void sizes_count_whole_blocks_and_never_overflow(void **state)
{
    static const struct {
        const char *dtype;
        uint64_t shape[3];
        size_t rank;
        int64_t size; /* or a negated errno */
    } cases[] = {
        {"F32", {0}, 0, 4},
        {"BF16", {4096, 128}, 2, 1048576},
        {"C128", {3}, 1, 48},
        {"F64", {5, 0, 7}, 3, 0},
        {"F4", {2, 3}, 2, 3},
        {"F4", {3}, 1, -EINVAL},
        {"F6_E2M3", {8}, 1, 6},
        {"Q4_K", {2, 256}, 2, 288},
        {"Q8_0", {31}, 1, -EINVAL},
        {"U8", {INT64_MAX}, 1, INT64_MAX},
        {"U16", {INT64_MAX}, 1, -EOVERFLOW},
        {"U8", {1ull << 32, 1ull << 32}, 2, -EOVERFLOW},
        {"U8", {1ull << 32, 0, 1ull << 32}, 3, -EOVERFLOW},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        uint64_t size = 0;
        int result = wfs_dtype_size(find(cases[i].dtype), cases[i].shape, cases[i].rank, &size);
        assert_int_equal(result < 0 ? result : (int64_t)size, cases[i].size);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_dtype_is_found_by_exactly_its_name),
        cmocka_unit_test(sizes_count_whole_blocks_and_never_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
