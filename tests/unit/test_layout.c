/* Layouts and read_ranges, against a reference that is simply the expected bytes in memory. */
#include "scratch.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "layout/layout.h"

#define SOURCES 3
/* Past the largest direct read, and no multiple of a block. */
#define SOURCE_SIZE (3 * WFS_MIB + 123)
#define GUARD 0xee

typedef struct world {
    uint64_t seed;
    wfs_source *sources[SOURCES];
    unsigned char *contents[SOURCES];
} world;

static void world_clear(world *w)
{
    for (size_t i = 0; i < SOURCES; i++) {
        wfs_source_unref(w->sources[i]);
        free(w->contents[i]);
    }
}

static world make_world(uint64_t seed)
{
    world w = {seed};
    for (size_t i = 0; i < SOURCES; i++) {
        const char path[] = {(char)('a' + i), '\0'};
        w.contents[i] = random_bytes(&w.seed, SOURCE_SIZE);
        scratch_write(path, w.contents[i], SOURCE_SIZE);
        w.sources[i] = wfs_source_find(path, NULL);
    }
    return w;
}

static void drop_from_cache(const wfs_source *source)
{
    WFS_AUTOCLOSE int fd = open(wfs_source_path(source), O_RDONLY);
    assert_int_equal(fdatasync(fd), 0);
    assert_int_equal(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED), 0);
}

/* Ranges up to LARGEST bytes long, which often continue one another in the file or the layout. */
static void build(world *w, uint64_t largest, wfs_layout *layout, unsigned char *expected,
                  uint64_t length)
{
    size_t header_length = random_below(&w->seed, 2) * random_below(&w->seed, 5000);
    unsigned char *header = random_bytes(&w->seed, header_length);
    memcpy(expected, header, header_length);
    wfs_layout_set_header(layout, (char *)header, header_length);

    uint64_t source = 0;
    uint64_t from = 0;
    for (;;) {
        uint64_t at = layout->length + random_below(&w->seed, 2) * random_below(&w->seed, 256);
        uint64_t n = random_below(&w->seed, largest + 1);
        if (at + n > length)
            break;
        if (from + n > SOURCE_SIZE || random_below(&w->seed, largest < 100 ? 500 : 3) == 0) {
            source = random_below(&w->seed, SOURCES);
            from = SOURCE_SIZE - n;
            from -= random_below(&w->seed, 2) * random_below(&w->seed, from + 1);
        }
        assert_int_equal(wfs_layout_add(layout, at, w->sources[source], NULL, from, n, NULL), 0);
        memcpy(expected + at, w->contents[source] + from, n);
        from += n;
    }
    assert_int_equal(wfs_layout_add(layout, length, w->sources[0], NULL, 0, 0, NULL), 0);
}

static void check_window(const wfs_layout *layout, const unsigned char *expected, uint64_t offset,
                         size_t length, wfs_reading *reading)
{
    WFS_AUTOFREE unsigned char *buffer = malloc(length + 2);
    if (!buffer)
        abort();
    memset(buffer, GUARD, length + 2);
    wfs_error error;
    if (wfs_read_ranges(layout, offset, buffer + 1, length, reading, &error) < 0)
        fail_msg("%s", error.message);
    if (memcmp(buffer + 1, expected + offset, length) != 0)
        fail_msg("the %zu bytes at %ju differ", length, (uintmax_t)offset);
    assert_int_equal(buffer[0], GUARD);
    assert_int_equal(buffer[length + 1], GUARD);
}

/* Returns how many bytes went past the page cache. */
static uint64_t compare_with_the_reference(wfs_io io)
{
    static const uint64_t largest[] = {40, 5000, 200000, SOURCE_SIZE};
    WFS_AUTO(world) w = make_world(1 + io);
    WFS_AUTO(wfs_reading) reading = {.io = io};
    for (size_t round = 0; round < 3 * COUNT(largest); round++) {
        uint64_t most = largest[round % COUNT(largest)];
        uint64_t length = 100000 + 3 * most;
        WFS_AUTOFREE unsigned char *expected = calloc(length, 1);
        WFS_AUTO(wfs_layout) layout = {0};
        if (!expected)
            abort();
        build(&w, most, &layout, expected, length);
        if (round % 2)
            assert_int_equal(wfs_layout_hold(&layout, NULL), 0);
        drop_from_cache(w.sources[round % SOURCES]);
        check_window(&layout, expected, 0, length, &reading);
        for (int i = 0; i < 20; i++) {
            uint64_t offset = random_below(&w.seed, length + 1);
            uint64_t n = random_below(&w.seed, length - offset + 1) >> random_below(&w.seed, 12);
            check_window(&layout, expected, offset, n, &reading);
        }
    }
    return reading.direct_bytes;
}

static void buffered_reads_equal_the_reference(void **state)
{
    assert_int_equal(compare_with_the_reference(WFS_IO_BUFFERED), 0);
}

static void direct_reads_equal_the_reference(void **state)
{
    uint64_t direct_bytes = compare_with_the_reference(WFS_IO_DIRECT);
    WFS_AUTOCLOSE int fd = open("a", O_RDONLY | O_DIRECT);
    assert_int_equal(direct_bytes > 0, fd >= 0);
}

static void automatic_reads_equal_the_reference(void **state)
{
    compare_with_the_reference(WFS_IO_AUTO);
}

/* A layout of all of a new file called "one". */
static wfs_layout layout_of(const char *text)
{
    scratch_write("one", text, strlen(text));
    WFS_AUTOPTR(wfs_source) source = wfs_source_find("one", NULL);
    wfs_layout layout = {0};
    assert_int_equal(wfs_layout_add(&layout, 0, source, NULL, 0, strlen(text), NULL), 0);
    return layout;
}

static void a_window_past_the_end_is_refused(void **state)
{
    WFS_AUTO(wfs_layout) layout = layout_of("abcd");
    char buffer[8];
    wfs_error error;
    assert_int_equal(wfs_read_ranges(&layout, 4, buffer, 0, NULL, &error), 0);
    assert_int_equal(wfs_read_ranges(&layout, 1, buffer, 4, NULL, &error), -EINVAL);
    assert_int_equal(wfs_read_ranges(&layout, UINT64_MAX, buffer, 2, NULL, &error), -EINVAL);
    assert_error(&error, EINVAL, "pass the end");
}

static void only_a_held_source_outlives_a_rename_over_it(void **state)
{
    WFS_AUTO(wfs_layout) held = layout_of("old!");
    WFS_AUTOPTR(wfs_source) source = wfs_source_find("one", NULL);
    assert_int_equal(wfs_layout_hold(&held, NULL), 0);
    scratch_write("two", "new!", 4);
    assert_int_equal(rename("two", "one"), 0);
    check_window(&held, (const unsigned char *)"old!", 0, 4, NULL);

    char buffer[4];
    wfs_error error;
    assert_int_equal(wfs_source_read(source, 0, buffer, 4, &error), -ESTALE);
    assert_error(&error, ESTALE, "one: changed");
}

static void a_truncated_or_rewritten_source_fails_in_every_mode(void **state)
{
    static const char *const contents[] = {"ab", "wxyz"};
    for (size_t i = 0; i < 3 * COUNT(contents); i++) {
        WFS_AUTO(wfs_layout) layout = layout_of("abcd");
        WFS_AUTO(wfs_reading) reading = {.io = (wfs_io)(i % 3)};
        assert_int_equal(wfs_layout_hold(&layout, NULL), 0);
        scratch_write("one", contents[i / 3], strlen(contents[i / 3]));
        /* The clock may not have ticked since the first write. */
        assert_int_equal(utimensat(AT_FDCWD, "one", (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
        char buffer[4];
        wfs_error error;
        assert_int_equal(wfs_read_ranges(&layout, 0, buffer, 4, &reading, &error), -EIO);
        assert_error(&error, EIO, "one: changed while it was being read");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffered_reads_equal_the_reference),
        cmocka_unit_test(direct_reads_equal_the_reference),
        cmocka_unit_test(automatic_reads_equal_the_reference),
        cmocka_unit_test(a_window_past_the_end_is_refused),
        cmocka_unit_test(only_a_held_source_outlives_a_rename_over_it),
        cmocka_unit_test(a_truncated_or_rewritten_source_fails_in_every_mode),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
