/* The JSON writer's punctuation. */
#include "scratch.h"

#include <math.h>

#include "base/cleanup.h"
#include "base/json.h"

static void write_sample(wfs_json *json, bool has_lines)
{
    wfs_json_object(json, NULL);
    if (has_lines)
        wfs_json_use_lines(json);
    wfs_json_key(json, "a\"\0", 3);
    wfs_json_string(json, NULL, NULL);
    wfs_json_array(json, "none");
    wfs_json_use_lines(json);
    wfs_json_end(json);
    wfs_json_array(json, "some");
    if (has_lines)
        wfs_json_use_lines(json);
    wfs_json_numbers(json, NULL, (uint64_t[]){1, UINT64_MAX}, 2);
    wfs_json_object(json, NULL);
    wfs_json_bool(json, "b", true);
    wfs_json_hex(json, "h", 255);
    wfs_json_end(json);
    wfs_json_end(json);
    wfs_json_finish(json);
}

static void commas_stand_between_values_in_each_style(void **state)
{
    WFS_AUTO(wfs_text) out = {0};
    write_sample(&(wfs_json){&out, .is_compact = true}, false);
    assert_string_equal(out.data,
                        "{\"a\\\"\\u0000\":null,\"none\":[],\"some\":[[1,18446744073709551615],"
                        "{\"b\":true,\"h\":\"00000000000000ff\"}]}\n");
    wfs_text_reset(&out);
    write_sample(&(wfs_json){&out}, true);
    assert_string_equal(out.data, "{\n  \"a\\\"\\u0000\": null,\n  \"none\": [],\n  \"some\": [\n"
                                  "    [1,18446744073709551615],\n"
                                  "    {\"b\": true, \"h\": \"00000000000000ff\"}\n  ]\n}\n");
}

static void the_text_may_be_emptied_between_values(void **state)
{
    WFS_AUTO(wfs_text) out = {0};
    wfs_json json = {&out};
    wfs_json_array(&json, NULL);
    wfs_json_number(&json, NULL, 1);
    wfs_text_reset(&out);
    wfs_json_rounded(&json, NULL, 0.256, 2);
    wfs_json_rounded(&json, NULL, INFINITY, 2);
    wfs_json_number_or_null(&json, NULL, 3, false);
    wfs_json_finish(&json);
    assert_string_equal(out.data, ", 0.26, \"Infinity\", null]\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(commas_stand_between_values_in_each_style),
        cmocka_unit_test(the_text_may_be_emptied_between_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
