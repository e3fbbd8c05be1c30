/* Text and errors: whatever bytes go in, harmless UTF-8 comes out. */
#include "scratch.h"

#include <jansson.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

static void assert_printable(const char *text)
{
    json_t *valid = json_string(text);
    assert_non_null(valid);
    json_decref(valid);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        assert_false(*c < 0x20 || *c == 0x7f || (*c == 0xc2 && c[1] < 0xa0));
}

static void only_well_formed_utf8_has_a_length(void **state)
{
    static const char *const good[] = {"a", "\xc3\xa9", "\xe2\x82\xac", "\xf4\x8f\xbf\xbf"};
    static const char *const bad[] = {"\x80",         "\xc0\xaf",         "\xe0\x80\xaf", "\xc3(",
                                      "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82",     "\xff"};
    for (size_t i = 0; i < COUNT(good); i++)
        assert_int_equal(wfs_utf8_length(good[i], strlen(good[i])), i + 1);
    for (size_t i = 0; i < COUNT(bad); i++)
        assert_int_equal(wfs_utf8_length(bad[i], strlen(bad[i])), 0);
}

static void escapes_are_as_documented(void **state)
{
    static const char name[] = "a\"\\\n\0\x1b\xc2\x9b\xff\xc3\xa9";
    WFS_AUTO(wfs_text) text = {0};
    wfs_text_json(&text, name, sizeof(name) - 1);
    assert_string_equal(text.data, "\"a\\\"\\\\\\u000a\\u0000\\u001b\\u009b\\ufffd\xc3\xa9\"");
    wfs_text_reset(&text);
    wfs_text_printable(&text, name, sizeof(name) - 1);
    assert_string_equal(text.data, "a\"\\\\x0a\\x00\\x1b\\xc2\\x9b\\xff\xc3\xa9");
}

static void any_bytes_give_valid_json_and_a_printable_message(void **state)
{
    uint64_t seed = 1;
    for (int round = 0; round < 500; round++) {
        size_t length = random_below(&seed, 1500);
        WFS_AUTOFREE char *bytes = (char *)random_bytes(&seed, length);
        WFS_AUTO(wfs_text) text = {0};
        wfs_text_json(&text, bytes, length);
        assert_printable(text.data);
        json_t *parsed = json_loads(text.data, JSON_DECODE_ANY, NULL);
        assert_true(json_is_string(parsed));
        json_decref(parsed);

        wfs_error error;
        wfs_error_set(&error, EIO, "file: %.*s: cause", (int)length, bytes);
        assert_printable(error.message);
        assert_true(strlen(error.message) < WFS_MESSAGE_SIZE);
        assert_int_equal(strncmp(error.message, "file: ", 6), 0);
        assert_true(wfs_has_suffix(error.message, ": cause"));
    }
}

static void numbers_shapes_and_sizes_read_well(void **state)
{
    WFS_AUTO(wfs_text) text = {0};
    wfs_text_shape(&text, NULL, 0);
    wfs_text_shape(&text, (uint64_t[]){0, UINT64_MAX}, 2);
    wfs_json_string(&(wfs_json){&text}, NULL, NULL);
    assert_string_equal(text.data, "[][0,18446744073709551615]null");
    assert_string_equal(WFS_SIZE(1023), "1023 B");
    assert_string_equal(WFS_SIZE(1536 << 20), "1.5 GiB");
    assert_string_equal(WFS_SIZE(UINT64_MAX), "16.0 EiB");
}

static void a_failed_append_is_remembered(void **state)
{
    wfs_text text = {0};
    wfs_text_puts(&text, "before");
    assert_null(wfs_text_extend(&text, SIZE_MAX));
    wfs_text_puts(&text, "after");
    assert_null(wfs_text_take(&text));
}

static void an_error_can_wrap_itself_and_name_errno(void **state)
{
    wfs_error error;
    errno = ENOENT;
    assert_int_equal(wfs_fail(&error, errno, "x: %m"), -ENOENT);
    assert_int_equal(wfs_fail(&error, error.code, "outer: %s", error.message), -ENOENT);
    assert_string_equal(error.message, "outer: x: No such file or directory");
    assert_int_equal(wfs_fail(NULL, EINVAL, "nobody listens"), -EINVAL);
    assert_int_equal(wfs_fail(&error, 0, "a failure without a code"), -EIO);
    assert_int_equal(error.code, EIO);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_well_formed_utf8_has_a_length),
        cmocka_unit_test(escapes_are_as_documented),
        cmocka_unit_test(any_bytes_give_valid_json_and_a_printable_message),
        cmocka_unit_test(numbers_shapes_and_sizes_read_well),
        cmocka_unit_test(a_failed_append_is_remembered),
        cmocka_unit_test(an_error_can_wrap_itself_and_name_errno),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
