/* The JSON scanner. */
#include "scratch.h"

#include <string.h>

#include "base/cleanup.h"
#include "format/io/json_scan.h"

static const char document[] =
    " {\"a\\u00e9\\u0000\" : [0, 18446744073709551615],\r\n\"b\":{\"c\":[NaN,\"]\\\"\",{}]}}";

static wfs_scanner scan(const char *text)
{
    return wfs_scan(text, strlen(text));
}

static void members_come_one_at_a_time(void **state)
{
    WFS_AUTO(wfs_text) scratch = {0};
    wfs_scanner scanner = scan(document);
    wfs_slice slice = {0};
    uint64_t number;
    assert_true(wfs_scan_open(&scanner, '{') && wfs_scan_member(&scanner, &slice, &scratch));
    assert_int_equal(slice.length, 4);
    assert_memory_equal(slice.bytes, "a\xc3\xa9", 4);
    assert_true(wfs_scan_open(&scanner, '['));
    assert_true(wfs_scan_element(&scanner) && wfs_scan_unsigned(&scanner, &number) && number == 0);
    assert_true(wfs_scan_element(&scanner) && wfs_scan_unsigned(&scanner, &number) &&
                number == UINT64_MAX);
    assert_false(wfs_scan_element(&scanner));
    assert_true(wfs_scan_member(&scanner, &slice, &scratch) && wfs_slice_is(slice, "b"));
    assert_true(wfs_scan_skip(&scanner, &slice));
    assert_true(wfs_slice_is(slice, "{\"c\":[NaN,\"]\\\"\",{}]}"));
    assert_false(wfs_scan_member(&scanner, &slice, &scratch));
    assert_null(scanner.problem);
}

/* Each prefix is a block of its own, so that a sanitizer sees a read past its end. */
static void every_prefix_ends_too_early(void **state)
{
    for (size_t length = 1; length < strlen(document); length++) {
        WFS_AUTOFREE char *prefix = malloc(length);
        if (!prefix)
            abort();
        wfs_scanner scanner = wfs_scan(memcpy(prefix, document, length), length);
        assert_false(wfs_scan_skip(&scanner, NULL));
        assert_string_equal(scanner.problem, "the text ends too early");
    }
}

static void damage_is_named_and_stops_the_scanner(void **state)
{
    static const char *const cases[][2] = {
        {"[1 2]", "a comma was expected"},
        {"[1,]", "a value was expected"},
        {"{\"a\" 1}", "a colon was expected"},
        {"{\"a\":1,}", "a string was expected"},
        {"\"a\nb\"", "a string holds a control character"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        wfs_scanner scanner = scan(cases[i][0]);
        assert_false(wfs_scan_skip(&scanner, NULL));
        assert_false(wfs_scan_skip(&scanner, NULL));
        assert_string_equal(scanner.problem, cases[i][1]);
    }
}

static void only_whole_numbers_of_64_bits_are_unsigned(void **state)
{
    static const char *const cases[] = {"-1", "1.0", "1e3", "\"1\"", "18446744073709551616"};
    for (size_t i = 0; i < COUNT(cases); i++) {
        wfs_scanner scanner = scan(cases[i]);
        uint64_t number;
        assert_false(wfs_scan_unsigned(&scanner, &number));
        assert_non_null(scanner.problem);
    }
}

static void nesting_is_bounded(void **state)
{
    char text[2 * (WFS_JSON_MAX_DEPTH + 1)];
    memset(text, '[', sizeof(text) / 2);
    memset(text + sizeof(text) / 2, ']', sizeof(text) / 2);
    wfs_scanner deepest = wfs_scan(text + 1, sizeof(text) - 2);
    assert_true(wfs_scan_skip(&deepest, NULL));
    wfs_scanner deeper = wfs_scan(text, sizeof(text));
    assert_false(wfs_scan_skip(&deeper, NULL));
    assert_string_equal(deeper.problem, "values are nested more than 128 deep");
}

static void every_byte_is_seen_at_every_place_in_a_string(void **state)
{
    enum {
        LENGTH = 24
    };
    for (int byte = 0; byte < 256; byte++) {
        for (size_t at = 0; at < LENGTH - 1; at++) {
            char text[LENGTH + 2];
            memset(text, 'n', sizeof(text));
            text[0] = text[LENGTH + 1] = '"';
            text[1 + at] = (char)byte;
            WFS_AUTO(wfs_text) scratch = {0};
            wfs_scanner scanner = wfs_scan(text, sizeof(text));
            wfs_slice string = {0};
            assert_int_equal(wfs_scan_string(&scanner, &string, &scratch), byte >= ' ');
            if (byte >= ' ')
                assert_int_equal(string.length, byte == '"' ? at : LENGTH - (byte == '\\'));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(members_come_one_at_a_time),
        cmocka_unit_test(every_prefix_ends_too_early),
        cmocka_unit_test(damage_is_named_and_stops_the_scanner),
        cmocka_unit_test(only_whole_numbers_of_64_bits_are_unsigned),
        cmocka_unit_test(nesting_is_bounded),
        cmocka_unit_test(every_byte_is_seen_at_every_place_in_a_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
