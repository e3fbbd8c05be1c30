/* The mapped file of <weightfs/file.h>. */
#include "scratch.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <weightfs/file.h>

#include "base/cleanup.h"
#include "base/size.h"

WFS_DEFINE_AUTOPTR(wfs_file, wfs_file_unref)
WFS_DEFINE_AUTOPTR(wfs_array, wfs_array_free)

/* Writes the file "data" and returns its bytes. */
static unsigned char *write_data(size_t length)
{
    uint64_t seed = length;
    unsigned char *bytes = random_bytes(&seed, length);
    scratch_write("data", bytes, length);
    return bytes;
}

static bool is_mapped(const void *page)
{
    unsigned char resident;
    return mincore((void *)page, 1, &resident) == 0;
}

static void open_gives_the_length_and_the_bytes(void **state)
{
    static const size_t lengths[] = {0, 1, 4095, 4096, 4097, 100000};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        WFS_AUTOFREE unsigned char *data = write_data(lengths[i]);
        WFS_AUTOPTR(wfs_file) file = wfs_file_open("data", NULL);
        assert_non_null(file);
        assert_int_equal(wfs_file_len(file), lengths[i]);
        assert_non_null(wfs_file_bytes(file));
        assert_memory_equal(wfs_file_bytes(file), data, lengths[i]);
    }
}

static void what_is_not_a_file_is_refused_by_name(void **state)
{
    wfs_error error;
    assert_null(wfs_file_open("absent", &error));
    assert_error(&error, ENOENT, "absent: No such file");
    assert_null(wfs_file_open("absent", NULL));
    assert_null(wfs_file_open(".", &error));
    assert_error(&error, EINVAL, "not a regular file");
    assert_null(wfs_file_read_ranges("absent", NULL, 0, 1, 0, &error));
    assert_error(&error, ENOENT, "absent");
}

static void an_array_is_a_view_where_aligned_and_a_copy_elsewhere(void **state)
{
    static const struct {
        const char *dtype;
        uint64_t size;
    } types[] = {{"U8", 1}, {"BF16", 2}, {"F32", 4}, {"I64", 8}, {"C128", 16}};
    WFS_AUTOFREE unsigned char *data = write_data(1000);
    WFS_AUTOPTR(wfs_file) file = wfs_file_open("data", NULL);
    for (size_t i = 0; i < COUNT(types); i++) {
        for (uint64_t offset = 0; offset <= 33; offset++) {
            WFS_AUTOPTR(wfs_array)
            array = wfs_file_array(file, offset, types[i].dtype, (uint64_t[]){3, 5}, 2, NULL);
            bool aligned = offset % types[i].size == 0;
            const char *bytes = wfs_array_data(array);
            assert_int_equal(wfs_array_size(array), 15 * types[i].size);
            assert_int_equal(wfs_array_is_view(array), aligned);
            assert_int_equal(bytes == (const char *)wfs_file_bytes(file) + offset, aligned);
            assert_int_equal((uintptr_t)bytes % types[i].size, 0);
            assert_memory_equal(bytes, data + offset, 15 * types[i].size);
        }
    }
}

static void scalars_and_empty_arrays_reach_the_very_end(void **state)
{
    WFS_AUTOFREE unsigned char *data = write_data(9);
    WFS_AUTOPTR(wfs_file) file = wfs_file_open("data", NULL);
    WFS_AUTOPTR(wfs_array) scalar = wfs_file_array(file, 5, "F32", NULL, 0, NULL);
    assert_int_equal(wfs_array_size(scalar), 4);
    assert_memory_equal(wfs_array_data(scalar), data + 5, 4);
    WFS_AUTOPTR(wfs_array) empty = wfs_file_array(file, 9, "F32", (uint64_t[]){7, 0}, 2, NULL);
    assert_int_equal(wfs_array_size(empty), 0);
    assert_non_null(wfs_array_data(empty));
}

static void a_bad_array_is_refused_with_its_cause(void **state)
{
    static const struct {
        uint64_t offset;
        const char *dtype;
        uint64_t length;
        int code;
        const char *phrase;
    } cases[] = {
        {97, "F32", 1, EINVAL, "pass the end"},
        {101, "U8", 0, EINVAL, "pass the end"},
        {UINT64_MAX, "U8", 2, EINVAL, "pass the end"},
        {0, "F64", (uint64_t)1 << 62, EOVERFLOW, "overflows"},
        {0, "Q4_0", 33, EINVAL, "whole blocks"},
        {0, "F31", 1, EINVAL, "no dtype called F31"},
    };
    free(write_data(100));
    WFS_AUTOPTR(wfs_file) file = wfs_file_open("data", NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        wfs_error error;
        assert_null(
            wfs_file_array(file, cases[i].offset, cases[i].dtype, &cases[i].length, 1, &error));
        assert_error(&error, cases[i].code, cases[i].phrase);
    }
}

static void the_mapping_lives_as_long_as_any_array_or_reference(void **state)
{
    WFS_AUTOFREE unsigned char *data = write_data(64);
    wfs_file *file = wfs_file_open("data", NULL);
    const void *page = wfs_file_bytes(file);
    wfs_array *array = wfs_file_array(file, 8, "U8", (uint64_t[]){56}, 1, NULL);
    assert_ptr_equal(wfs_file_ref(file), file);
    wfs_file_unref(file);
    wfs_file_unref(file);
    assert_int_equal(unlink("data"), 0);
    assert_memory_equal(wfs_array_data(array), data + 8, 56);
    assert_true(is_mapped(page));
    wfs_array_free(array);
    assert_false(is_mapped(page));
}

static void ranges_land_at_their_offsets_with_zeros_between(void **state)
{
    scratch_write("data", "abcdefghij", 10);
    const wfs_file_range ranges[] = {{7, 1, 3}, {0, 4, 2}, {10, 6, 0}, {0, 8, 4}};
    WFS_AUTOPTR(wfs_file) file = wfs_file_read_ranges("data", ranges, COUNT(ranges), 14, 0, NULL);
    /* The storage is no mapping of the file, so this cannot reach it. */
    assert_int_equal(truncate("data", 0), 0);
    assert_int_equal(wfs_file_len(file), 14);
    assert_memory_equal(wfs_file_bytes(file), "\0hijab\0\0abcd\0\0", 14);
    WFS_AUTOPTR(wfs_array) array = wfs_file_array(file, 8, "F32", NULL, 0, NULL);
    assert_true(wfs_array_is_view(array));
    assert_memory_equal(wfs_array_data(array), "abcd", 4);

    WFS_AUTOPTR(wfs_file) empty = wfs_file_read_ranges("data", NULL, 0, 0, 0, NULL);
    assert_int_equal(wfs_file_len(empty), 0);
}

static void bad_ranges_are_refused_with_their_cause(void **state)
{
    static const struct {
        wfs_file_range second;
        const char *phrase;
    } cases[] = {
        {{0, 0, 5}, "out of order"},
        {{0, 19, 5}, "overlaps"},
        {{96, 20, 5}, "pass the end of the file"},
        {{UINT64_MAX, 20, 2}, "pass the end of the file"},
        {{0, 46, 5}, "passes the end of the 50 bytes"},
        {{0, UINT64_MAX, 2}, "passes the end of the 50 bytes"},
    };
    free(write_data(100));
    wfs_error error;
    for (size_t i = 0; i < COUNT(cases); i++) {
        const wfs_file_range ranges[] = {{0, 10, 10}, cases[i].second};
        assert_null(wfs_file_read_ranges("data", ranges, 2, 50, 0, &error));
        assert_error(&error, EINVAL, cases[i].phrase);
    }
    assert_null(wfs_file_read_ranges("data", NULL, 0, UINT64_MAX, 0, &error));
    assert_error(&error, ENOMEM, "out of memory");
}

/* One file many times over makes a result large enough for three threads. */
static void any_number_of_threads_gives_the_same_bytes(void **state)
{
    enum {
        LENGTH = 3 * 1024 * 1024 + 7,
        COPIES = 44,
        STRIDE = LENGTH + 5
    };
    WFS_AUTOFREE unsigned char *data = write_data(LENGTH + COPIES);
    wfs_file_range ranges[COPIES];
    for (uint64_t i = 0; i < COPIES; i++)
        ranges[i] = (wfs_file_range){i, i * STRIDE, LENGTH};
    for (unsigned threads = 0; threads < 3; threads++) {
        WFS_AUTOPTR(wfs_file)
        file = wfs_file_read_ranges("data", ranges, COPIES, COPIES * STRIDE, threads, NULL);
        const char *bytes = wfs_file_bytes(file);
        for (size_t i = 0; i < COPIES; i++, bytes += STRIDE) {
            assert_int_equal(memcmp(bytes, data + i, LENGTH), 0);
            assert_memory_equal(bytes + LENGTH, "\0\0\0\0\0", STRIDE - LENGTH);
        }
    }
}

static void sizes_are_what_is_really_taken(void **state)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    assert_int_equal(wfs_mapping_size(0), 0);
    assert_int_equal(wfs_mapping_size(1), page);
    assert_int_equal(wfs_mapping_size(page), page);
    assert_int_equal(wfs_mapping_size(page + 1), 2 * page);
    assert_int_equal(wfs_mapping_size(UINT64_MAX - 1), UINT64_MAX);
    assert_int_equal(wfs_copy_size(0), 0);
    assert_int_equal(wfs_copy_size(1), page);
    assert_int_equal(wfs_copy_size(2 * WFS_MIB + 1), 4 * WFS_MIB);

    free(write_data(1));
    wfs_file *file = wfs_file_read_ranges("data", NULL, 0, 2 * WFS_MIB + 1, 0, NULL);
    const char *last = (const char *)wfs_file_bytes(file) + 4 * WFS_MIB - page;
    assert_true(is_mapped(last));
    wfs_file_unref(file);
    assert_false(is_mapped(last));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(open_gives_the_length_and_the_bytes),
        cmocka_unit_test(what_is_not_a_file_is_refused_by_name),
        cmocka_unit_test(an_array_is_a_view_where_aligned_and_a_copy_elsewhere),
        cmocka_unit_test(scalars_and_empty_arrays_reach_the_very_end),
        cmocka_unit_test(a_bad_array_is_refused_with_its_cause),
        cmocka_unit_test(the_mapping_lives_as_long_as_any_array_or_reference),
        cmocka_unit_test(ranges_land_at_their_offsets_with_zeros_between),
        cmocka_unit_test(bad_ranges_are_refused_with_their_cause),
        cmocka_unit_test(any_number_of_threads_gives_the_same_bytes),
        cmocka_unit_test(sizes_are_what_is_really_taken),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
